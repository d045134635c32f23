"""The kind of cache that each layer of a transformers model needs, read from transformers' own cache."""

from typing import Any

from transformers import PreTrainedConfig, cache_utils


def default_layers(config: PreTrainedConfig) -> list[Any]:
    return cache_utils.DynamicCache(config=config).layers


def is_plain_attention(layer: Any) -> bool:
    """Full, sliding or chunked attention. Subclasses keep more than keys and values, and so do not count."""
    return type(layer) in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def has_keys(layer: Any) -> bool:
    """False for a convolution or a recurrence."""
    return isinstance(layer, cache_utils.CacheLayerMixin)
