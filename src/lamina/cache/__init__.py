"""The per-layer cache. Each model layer names the kind that it needs; any kind takes any storage format."""

from lamina.cache.attention import AttentionCache, AttentionSpec
from lamina.cache.compressed import CompressedCache, CompressedSpec
from lamina.cache.layer import CacheShape, LayerCache, LayerSpec
from lamina.cache.model import CacheLayout, KVCache
from lamina.cache.pool import KVCacheManager

__all__ = [
    "AttentionCache",
    "AttentionSpec",
    "CacheLayout",
    "CacheShape",
    "CompressedCache",
    "CompressedSpec",
    "KVCache",
    "KVCacheManager",
    "LayerCache",
    "LayerSpec",
]
