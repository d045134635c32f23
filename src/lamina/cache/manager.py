"""Gives each sequence a slot and pages of the engine's one KV cache, starting from the longest prefix that is there."""

from collections import OrderedDict
from dataclasses import dataclass, field

from lamina.cache.base import PAGE_SIZE, CacheShape, pages_for
from lamina.cache.kv_cache import KVCache
from lamina.cache.layout import CacheLayout
from lamina.cache.pages import Page, PagePool
from lamina.cache.snapshots import Snapshot, Snapshots
from lamina.utils.sequences import common_prefix_length


@dataclass(frozen=True)
class Prefix:
    """Tokens that need not be computed again."""

    length: int = 0
    pages: list[Page] = field(default_factory=list)
    slot: int | None = None  # that has their rings and states
    snapshot: Snapshot | None = None  # or else this has them
    paged_length: int = 0  # The pages had so many, which is more where the rings and states were lacking.


@dataclass
class _Slot:
    """Once its sequence has left, it keeps no pages, but still has that sequence's rings and states."""

    salt: bytes = b""  # Sequences share a prefix only if this is equal: it stands for all else that keys depend on.
    tokens: list[int] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    written: int = 0  # The furthest position reached. Rejected drafts have overwritten a ring's entries too.
    continues: bool = False  # Its rings and states came from a slot.


class KVCacheManager:
    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.allocations = 0
        self.snapshots = Snapshots(layout)
        self._has_slot_state = layout.has_slot_state
        self.release()

    def release(self) -> None:
        """Frees the memory. No sequence may have a slot."""
        self.cache: KVCache | None = None
        self.shape = CacheShape(0, 0)
        self.pool = PagePool()
        self.snapshots.clear()
        self._slots: list[_Slot] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # in the order of reuse

    @property
    def nbytes(self) -> int:
        cache = self.cache
        return cache.nbytes if cache else 0

    @property
    def device_bytes(self) -> int:
        """Fewer than `nbytes` when the cache is offloaded."""
        return self.layout.device_bytes(self.shape) if self.cache else 0

    @property
    def num_idle_slots(self) -> int:
        return len(self._idle)

    def keeps_slots_in(self, shape: CacheShape) -> bool:
        """A ring with more room for rollback would seem to hold entries that the smaller one had overwritten."""
        return not self._has_slot_state or shape.max_draft_tokens == self.shape.max_draft_tokens

    def grow(self, shape: CacheShape) -> None:
        """Moves to a cache that covers the present one. Unless `keeps_slots_in(shape)`, no sequence may have a slot."""
        cache = KVCache(self.layout, shape)
        if self.cache:
            cache.copy_pages_from(self.cache, len(self.pool.pages))
            if not self.keeps_slots_in(shape):
                self._slots = [_Slot() for _ in self._slots]
                self.snapshots.clear()
            for index, slot in enumerate(self._slots):
                if slot.written:
                    cache.copy_slot(index, index, slot.written, source=self.cache)
        added = range(len(self._slots), shape.num_slots)
        self._slots += [_Slot() for _ in added]
        self._idle = OrderedDict.fromkeys([*added, *self._idle])
        self.pool.size = shape.num_pages
        self.cache = cache
        self.shape = shape
        self.allocations += 1

    def find_prefix(self, salt: bytes, tokens: list[int]) -> Prefix:
        pages, length = self.pool.match(salt, tokens)
        if not (self._has_slot_state and length):
            return Prefix(length, pages)
        tokens = tokens[:length]
        holders = sorted({page.last_slot for page in pages})
        length, slot = max((self._resumable_length(slot, salt, tokens), slot) for slot in holders)
        snapshot = self.snapshots.longest(salt, tokens)
        if snapshot and len(snapshot.tokens) > length:
            length = len(snapshot.tokens)
            return Prefix(length, pages[: pages_for(length)], snapshot=snapshot, paged_length=len(tokens))
        return Prefix(length, pages[: pages_for(length)], slot if length else None, paged_length=len(tokens))

    def wants_snapshot(self, length: int, max_length: int) -> bool:
        """Whether a slot that goes on to `max_length` could not come back to `length` without one."""
        assert self.cache
        return bool(self.snapshots.limit) and not self.cache.can_resume(length, max_length)

    def take_snapshot(self, index: int) -> None:
        assert self.cache
        slot = self._slots[index]
        self.snapshots.take(self.cache, index, slot.salt, slot.tokens, slot.written, slot.continues)

    def prefix_in(self, index: int) -> Prefix:
        """All that a running sequence has, for a fork of it."""
        slot = self._slots[index]
        length = len(slot.tokens)
        return Prefix(length, slot.pages[: pages_for(length)], index if self._has_slot_state else None)

    def allocate(self, salt: bytes, tokens: list[int], prefix: Prefix) -> int | None:
        """A slot that holds the prefix and has pages for all the tokens, or None if pages are short."""
        shared = prefix.pages[: prefix.length // PAGE_SIZE]
        already_held = sum(page.ref_count > 0 for page in shared)
        if pages_for(len(tokens)) - already_held > self.pool.num_available:
            return None
        index = self._take_slot(prefix)
        slot = self._slots[index]
        slot.salt = salt
        slot.tokens = tokens[: len(shared) * PAGE_SIZE]
        for page in shared:
            self.pool.acquire(page)
            self._add_page(index, page)
        if partial := prefix.length % PAGE_SIZE:
            self._add_page(index, self._own_copy(prefix.pages[-1], partial))
            self.commit(index, tokens[len(slot.tokens) : prefix.length], slot.written)
        self.extend(index, len(tokens))
        return index

    def extend(self, index: int, length: int) -> bool:
        """Gives a slot pages for `length` tokens, unless there are too few."""
        missing = pages_for(length) - len(self._slots[index].pages)
        if missing > self.pool.num_available:
            return False
        for _ in range(missing):
            self._add_page(index, self.pool.allocate())
        return True

    def commit(self, index: int, tokens: list[int], written: int) -> None:
        """Records the tokens that a step has added. With rejected drafts, it has `written` further than those."""
        slot = self._slots[index]
        slot.written = max(slot.written, written)
        done = 0
        while done < len(tokens):
            number, offset = divmod(len(slot.tokens), PAGE_SIZE)
            part = tokens[done : done + PAGE_SIZE - offset]
            parent = slot.pages[number - 1].hash if number else slot.salt
            self.pool.append(slot.pages[number], parent, part)
            slot.tokens += part
            done += len(part)

    def free(self, index: int, is_intact: bool = True) -> None:
        """After a failed step a slot is not intact: some layers may have taken its tokens, and others not."""
        slot = self._slots[index]
        for page in reversed(slot.pages):  # The end of a text is evicted before its beginning.
            self.pool.release(page)
        slot.pages = []
        self._idle[index] = None
        if not (self._has_slot_state and is_intact):
            self._slots[index] = _Slot()
            self._idle.move_to_end(index, last=False)

    def _resumable_length(self, index: int, salt: bytes, tokens: list[int]) -> int:
        assert self.cache
        slot = self._slots[index]
        length = common_prefix_length(slot.tokens, tokens) if slot.salt == salt else 0
        return length if self.cache.can_resume(length, slot.written) else 0

    def _take_slot(self, prefix: Prefix) -> int:
        """An idle one, with the prefix's rings and states."""
        assert self.cache
        index = next(iter(self._idle))
        written = 0
        if prefix.slot is not None:
            source = self._slots[prefix.slot]
            written = source.written
            if prefix.slot in self._idle and self._loses_little(len(source.tokens), prefix.length):
                index = prefix.slot
            if index != prefix.slot:
                self._slots[index] = _Slot()  # An interrupted copy leaves an empty slot, never a mixed one.
                self.cache.copy_slot(index, prefix.slot, written)
        elif prefix.snapshot:
            written = prefix.snapshot.written
            self._slots[index] = _Slot()
            self.snapshots.restore(prefix.snapshot, self.cache, index)
        del self._idle[index]
        self._slots[index] = _Slot(written=written, continues=prefix.slot is not None)
        return index

    def _own_copy(self, source: Page, length: int) -> Page:
        """A page that the caller alone holds, with the first entries of `source`."""
        assert self.cache
        if source.ref_count == 0 and self._loses_little(len(source.tokens), length):
            self.pool.acquire(source)
            self.pool.clear(source)
            return source
        page = self.pool.allocate()
        if page is not source:
            self.cache.copy_page(page.index, source.index, length)
        return page

    def _loses_little(self, cached_length: int, kept_length: int) -> bool:
        """Whether to take over what is cached instead of copying it: no more than a draft would be overwritten."""
        return cached_length - kept_length <= self.shape.max_draft_tokens

    def _add_page(self, index: int, page: Page) -> None:
        assert self.cache
        pages = self._slots[index].pages
        self.cache.assign_page(index, len(pages), page.index)
        pages.append(page)
        page.last_slot = index
