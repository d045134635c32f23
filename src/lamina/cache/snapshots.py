"""Copies of slots' rings and states. Pages can be resumed at any token, but those only where they stand."""

from collections import OrderedDict
from dataclasses import dataclass, replace

import torch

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
    is_interim: bool  # The text had only gone on since an earlier snapshot, with nothing rewritten.


class Snapshots:
    """Each is allocated when it is taken. Past `limit`, the least recently used goes.

    A template may keep the reasoning through many tool calls, and drop it all at the user's next turn. That turn needs
    the snapshot from before the calls, so it stays fresh while they go on, and those of the calls give way.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.limit = 0
        self._is_offloaded = bool(layout.offloader)
        device = HOST if self._is_offloaded else layout.device
        self._layout = replace(layout, device=device, offloader=None, has_dummy_slot=False)
        self._snapshots: OrderedDict[Snapshot, None] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(snapshot.cache.nbytes for snapshot in list(self._snapshots))

    @property
    def device_bytes(self) -> int:
        return 0 if self._is_offloaded else self.nbytes

    def bytes_of_one(self, shape: CacheShape) -> int:
        return self._layout.nbytes(_one_slot(shape))

    def clear(self) -> None:
        self._snapshots.clear()

    def take(self, cache: KVCache, slot: int, salt: bytes, tokens: list[int], written: int, continues: bool) -> None:
        """`continues` says that the sequence took over from another's slot, and not from a snapshot."""
        earlier = self._along(salt, tokens)
        if not self.limit or (earlier and len(earlier[-1].tokens) == len(tokens)):
            return
        is_interim = continues and bool(earlier)
        if is_interim:
            for snapshot in reversed(earlier):
                self._snapshots.move_to_end(snapshot, last=not snapshot.is_interim)
                if not snapshot.is_interim:
                    break
        while len(self._snapshots) >= self.limit:
            self._snapshots.popitem(last=False)
        try:
            copy = KVCache(self._layout, _one_slot(cache.shape))
        except torch.OutOfMemoryError:  # A later prompt will be slower, which is no reason to fail this one.
            return
        copy.copy_slot(0, slot, written, source=cache)
        self._snapshots[Snapshot(salt, tokens[:], written, copy, is_interim)] = None

    def longest(self, salt: bytes, tokens: list[int]) -> Snapshot | None:
        return next(reversed(self._along(salt, tokens)), None)

    def restore(self, snapshot: Snapshot, cache: KVCache, slot: int) -> None:
        self._snapshots.move_to_end(snapshot)
        cache.copy_slot(slot, 0, snapshot.written, source=snapshot.cache)

    def _along(self, salt: bytes, tokens: list[int]) -> list[Snapshot]:
        """Those that were taken somewhere along these tokens, the shortest first."""
        matches = (own for own in self._snapshots if own.salt == salt and own.tokens == tokens[: len(own.tokens)])
        return sorted(matches, key=lambda snapshot: len(snapshot.tokens))


def _one_slot(shape: CacheShape) -> CacheShape:
    return replace(shape, num_slots=1, max_pages=0)
