"""The per-layer KV cache. Each model layer names the kind that it needs; any kind takes any storage format."""

from lamina.cache.attention import AttentionCache, AttentionSpec
from lamina.cache.base import CacheShape, LayerCache, LayerSpec
from lamina.cache.compressed import CompressedCache, CompressedSpec
from lamina.cache.empty import EmptySpec
from lamina.cache.indexed import IndexedCache, IndexedSpec
from lamina.cache.kv_cache import KVCache
from lamina.cache.layout import CacheLayout
from lamina.cache.manager import KVCacheManager, Prefix
from lamina.cache.recurrent import RecurrentCache, RecurrentSpec

__all__ = [
    "AttentionCache",
    "AttentionSpec",
    "CacheLayout",
    "CacheShape",
    "CompressedCache",
    "CompressedSpec",
    "EmptySpec",
    "IndexedCache",
    "IndexedSpec",
    "KVCache",
    "KVCacheManager",
    "LayerCache",
    "LayerSpec",
    "Prefix",
    "RecurrentCache",
    "RecurrentSpec",
]
