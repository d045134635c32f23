"""How large the engine's cache is: as the calls in flight need, within the settings and the free memory."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import reduce

from lamina.cache import CacheShape, KVCacheManager
from lamina.config import Settings
from lamina.engine.admission import Admission
from lamina.engine.request import Call
from lamina.utils.numbers import next_power_of_two, round_up

MAX_AUTOMATIC_SLOTS = 256  # for all calls together
SNAPSHOTS_PER_SLOT = 2
MIN_SNAPSHOTS = 8
EMPTY = CacheShape(0, 0)


class CacheSizer:
    """A call that is alone gets exactly what `lamina plan` says. Among others it gets the next power of two, because
    growing copies the cache and drops its graphs."""

    def __init__(
        self, manager: KVCacheManager, admission: Admission, settings: Settings, free_memory: Callable[[], int]
    ) -> None:
        self._manager = manager
        self._admission = admission
        self._settings = settings
        self._free_memory = free_memory
        self._allocations_seen = 0
        self.reset()

    def reset(self) -> None:
        self._slots = 0  # that the calls in flight could use
        self._pages = 0
        self._in_buckets: dict[Call, int] = {}  # For the calls whose cache grows as they go: the capacity so far.
        self._unserved: dict[Call, None] = {}  # The cache has not been sized for these yet.

    def add(self, call: Call) -> None:
        self._slots += call.cache_shape.num_slots
        self._pages += call.cache_shape.num_pages
        self._unserved[call] = None
        if call.options.cache_growth:
            self._in_buckets[call] = 0
            self._reach(call, max(len(request.sequences[0].tokens) for request in call.waiting))

    def remove(self, call: Call) -> None:
        self._slots -= call.cache_shape.num_slots
        self._pages -= call.cache_shape.num_pages
        self._in_buckets.pop(call, None)
        self._unserved.pop(call, None)

    def resize(self, calls: Collection[Call]) -> None:
        """Before each step."""
        if self._in_buckets:
            next_to_start = [call.waiting[0] for call in self._in_buckets if call.waiting]  # perhaps after a preemption
            for request in [*self._admission.running, *next_to_start]:
                if request.call in self._in_buckets:
                    self._reach(request.call, len(request.sequences[0].tokens))
        if not self._unserved:
            return
        current = self._manager.shape
        wanted = self._wanted(self._minimum(self._unserved))
        if not current.covers(wanted):
            if len(calls) > 1:
                wanted = self._rounded_up(wanted)
            self._grow_towards(wanted, self._minimum(calls))
        self._limit_snapshots()
        self._unserved.clear()

    def start_over(self, calls: Collection[Call]) -> None:
        """With the smallest cache in which the calls can run, one after another."""
        self._admission.preempt_all()
        self._manager.release()
        self._manager.grow(self._minimum(calls))
        self._unserved.clear()

    def _limit_snapshots(self) -> None:
        """Together they may take a quarter of the memory that is free beside the cache."""
        manager = self._manager
        if not manager.layout.has_slot_state or manager.allocations == self._allocations_seen:
            return
        self._allocations_seen = manager.allocations
        snapshots = manager.snapshots
        wanted = self._settings.max_snapshots
        if wanted is None:
            wanted = max(MIN_SNAPSHOTS, SNAPSHOTS_PER_SLOT * manager.shape.num_slots)
        room = self._free_memory() + snapshots.device_bytes
        snapshots.limit = min(wanted, room // 4 // max(1, snapshots.bytes_of_one(manager.shape)))

    def _reach(self, call: Call, length: int) -> None:
        capacity = round_up(length + call.cache_shape.max_draft_tokens, call.options.cache_growth or 1)
        if capacity > self._in_buckets[call]:
            self._in_buckets[call] = capacity
            self._unserved[call] = None

    def _minimum(self, calls: Collection[Call]) -> CacheShape:
        shapes = (
            replace(call.min_cache_shape, capacity=self._in_buckets.get(call, call.min_cache_shape.capacity))
            for call in calls
        )
        return reduce(CacheShape.union, shapes, EMPTY)

    def _wanted(self, minimum: CacheShape) -> CacheShape:
        slots = max(minimum.num_slots, min(self._slots, MAX_AUTOMATIC_SLOTS))
        capacity = max(minimum.capacity, self._manager.shape.capacity)
        return shape_within(self._settings, CacheShape(slots, capacity, minimum.max_draft_tokens, self._pages))

    def _rounded_up(self, wanted: CacheShape) -> CacheShape:
        current = self._manager.shape

        def size(needed: int, present: int) -> int:
            return next_power_of_two(needed) if needed > present else present

        slots = size(wanted.num_slots, current.num_slots)
        capacity = self._settings.max_cache_len or size(wanted.capacity, current.capacity)
        pages = size(wanted.num_pages, current.num_pages)
        return shape_within(self._settings, CacheShape(slots, capacity, wanted.max_draft_tokens, pages))

    def _grow_towards(self, wanted: CacheShape, minimum: CacheShape) -> None:
        manager = self._manager
        # The cache may take half of what is free. The rest is for activations and for other programs.
        allowed = self._free_memory() // 2
        shape = self._shrunk(wanted, minimum.union(manager.shape), allowed)
        if manager.shape.covers(shape):
            return
        if manager.cache and manager.layout.device_bytes(shape) > allowed:  # The old and the new do not fit together.
            self._admission.preempt_all()
            manager.release()
            shape = self._shrunk(replace(wanted, capacity=minimum.capacity), minimum, self._free_memory() // 2)
        if not manager.keeps_slots_in(shape):
            self._admission.preempt_all()
        manager.grow(shape)

    def _shrunk(self, shape: CacheShape, floor: CacheShape, allowed_bytes: int) -> CacheShape:
        """Halves the pages, and the slots where those take memory, until it fits or halving saves nothing."""
        layout = self._manager.layout
        shape = shape.union(floor)
        while layout.device_bytes(shape) > allowed_bytes:
            slots = shape.num_slots // 2 if layout.has_slot_state else shape.num_slots
            smaller = floor.union(CacheShape(slots, floor.capacity, 0, shape.num_pages // 2))
            if layout.device_bytes(smaller) == layout.device_bytes(shape):
                return floor if layout.device_bytes(floor) < layout.device_bytes(shape) else smaller
            shape = smaller
        return shape


def shape_within(settings: Settings, needed: CacheShape) -> CacheShape:
    """A size that the settings fix gives every slot all its pages, up to `max_cache_tokens`."""
    is_fixed = settings.max_batch_size or settings.max_cache_len
    shape = CacheShape(settings.max_batch_size or needed.num_slots, needed.capacity, needed.max_draft_tokens)
    pages = shape.num_pages if is_fixed else needed.num_pages
    if settings.max_cache_tokens:
        pages = min(pages, CacheShape(1, settings.max_cache_tokens).num_pages)
    return replace(shape, max_pages=pages)
