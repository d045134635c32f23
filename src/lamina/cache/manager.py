"""The one KV cache that an engine keeps between calls, and when it is replaced by a larger one."""

from collections.abc import Callable
from weakref import WeakValueDictionary

from lamina.cache.base import CacheShape
from lamina.cache.kv_cache import KVCache
from lamina.cache.layout import CacheLayout


class KVCacheManager:
    def __init__(
        self,
        layout: CacheLayout,
        free_memory: Callable[[], int],
        max_slots: int | None = None,
        max_length: int | None = None,
    ) -> None:
        self.layout = layout
        self.free_memory = free_memory
        self.max_slots = max_slots
        self.max_length = max_length
        self.cache: KVCache | None = None
        self.allocations = 0
        # The request in each slot. Between two steps of a stream, another call may take its slot.
        self.owners: WeakValueDictionary[int, object] = WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes if self.cache else 0

    @property
    def device_bytes(self) -> int:
        """Fewer than `nbytes` when the cache is offloaded."""
        return self.layout.device_bytes(self.cache.shape) if self.cache else 0

    def holds(self, shape: CacheShape) -> bool:
        return self.cache is not None and self.cache.shape.covers(shape)

    def reserve(self, needed: CacheShape) -> KVCache:
        """A cache of at least this shape. Slots keep their content unless memory is short, so check their lengths."""
        if self.cache and self.holds(needed):
            return self.cache
        shape = needed.union(self.cache.shape) if self.cache else needed
        if self.layout.device_bytes(shape) > self.free_memory() // 2:
            self.release()
            shape = needed
        cache = KVCache(self.layout, shape)
        if self.cache:
            cache.copy_from(self.cache)
        self.cache = cache
        self.allocations += 1
        return cache

    def release(self) -> None:
        self.cache = None
        self.owners.clear()
