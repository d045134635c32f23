"""The one cache that an engine keeps between calls, and when it is replaced."""

from weakref import WeakValueDictionary

from lamina.cache.layer import CacheShape
from lamina.cache.model import CacheLayout, KVCache
from lamina.distributed.group import ALONE, Group


class KVCacheManager:
    def __init__(
        self, layout: CacheLayout, max_rows: int | None = None, max_length: int | None = None, group: Group = ALONE
    ) -> None:
        self.layout, self.max_rows, self.max_length = layout, max_rows, max_length
        self.group = group
        self.cache: KVCache | None = None
        self.allocations = 0
        # Who is using each row. Between two steps of a stream, another call may take its row.
        self.owners: WeakValueDictionary[int, object] = WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes if self.cache else 0

    @property
    def device_bytes(self) -> int:
        """Fewer than `nbytes` when the cache is offloaded."""
        return self.layout.device_bytes(self.cache.extent) if self.cache else 0

    def free_memory(self) -> int:
        return self.group.free_memory(self.layout.device)

    def holds(self, extent: CacheShape) -> bool:
        return self.cache is not None and self.cache.extent.covers(extent)

    def reserve(self, needed: CacheShape) -> KVCache:
        """A cache of at least this extent. Rows keep their content unless memory is short; check their lengths."""
        if self.cache and self.holds(needed):
            return self.cache
        extent = needed.union(self.cache.extent) if self.cache else needed
        if self.layout.device_bytes(extent) > self.free_memory() // 2:
            self.release()
            extent = needed
        cache = KVCache(self.layout, extent)
        if self.cache:
            cache.inherit(self.cache)
        self.cache = cache
        self.allocations += 1
        return cache

    def release(self) -> None:
        self.cache = None
        self.owners.clear()
