"""Copies of slots' rings and states. Pages can be resumed at any token, but those only where they stand."""

from collections import OrderedDict
from dataclasses import dataclass, replace

from lamina.cache.base import CacheShape
from lamina.cache.kv_cache import KVCache
from lamina.cache.layout import CacheLayout
from lamina.utils.memory import HOST


@dataclass(frozen=True, eq=False)
class Snapshot:
    salt: bytes
    tokens: list[int]
    written: int
    cache: KVCache  # of one slot, and no pages


class Snapshots:
    """Each is allocated when it is taken. Past `limit`, the least recently used goes."""

    def __init__(self, layout: CacheLayout) -> None:
        self.limit = 0
        device = HOST if layout.offloader else layout.device
        self._layout = replace(layout, device=device, offloader=None, has_dummy_slot=False)
        self._snapshots: OrderedDict[Snapshot, None] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(snapshot.cache.nbytes for snapshot in list(self._snapshots))

    def bytes_of_one(self, shape: CacheShape) -> int:
        return self._layout.nbytes(_one_slot(shape))

    def clear(self) -> None:
        self._snapshots.clear()

    def take(self, cache: KVCache, slot: int, salt: bytes, tokens: list[int], written: int) -> None:
        existing = self.longest(salt, tokens)
        if not self.limit or (existing and len(existing.tokens) == len(tokens)):
            return
        while len(self._snapshots) >= self.limit:
            self._snapshots.popitem(last=False)
        copy = KVCache(self._layout, _one_slot(cache.shape))
        copy.copy_slot(0, slot, written, source=cache)
        self._snapshots[Snapshot(salt, tokens[:], written, copy)] = None

    def longest(self, salt: bytes, tokens: list[int]) -> Snapshot | None:
        """Of those that were taken somewhere along these tokens."""
        matches = (own for own in self._snapshots if own.salt == salt and own.tokens == tokens[: len(own.tokens)])
        return max(matches, key=lambda snapshot: len(snapshot.tokens), default=None)

    def restore(self, snapshot: Snapshot, cache: KVCache, slot: int) -> None:
        self._snapshots.move_to_end(snapshot)
        cache.copy_slot(slot, 0, snapshot.written, source=snapshot.cache)


def _one_slot(shape: CacheShape) -> CacheShape:
    return replace(shape, num_slots=1, max_pages=0)
