"""The per-layer cache. Each model layer names the kind that it needs; any kind takes any storage format."""

from lamina.cache.attention import AttentionCache, AttentionSpec
from lamina.cache.compressed import CompressedCache, CompressedSpec
from lamina.cache.layer import Extent, LayerCache, LayerSpec
from lamina.cache.model import CacheLayout, ModelCache
from lamina.cache.pool import CachePool

__all__ = [
    "AttentionCache",
    "AttentionSpec",
    "CacheLayout",
    "CachePool",
    "CompressedCache",
    "CompressedSpec",
    "Extent",
    "LayerCache",
    "LayerSpec",
    "ModelCache",
]
