"""`lamina.Cache`, a KV cache for transformers' own `forward` and `generate`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import PreTrainedConfig, cache_utils

from lamina.config import Settings
from lamina.errors import UnsupportedModelError, UsageError
from lamina.hf.layer_kinds import default_layers, has_keys, is_plain_attention
from lamina.hf.padded_layer import PaddedLayer, StorageSettings
from lamina.ops.kv_formats import dtypes_by_layer


class Cache(cache_utils.Cache):
    """A cache for transformers' own `forward` and `generate`. `docs/cache.md` describes it.

    It takes its batch size, heads, dtype and device from the first tensors that it sees. With `max_batch_size` it
    allocates at once, and with `max_cache_len=None` it grows.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        max_cache_len: int | None,
        max_batch_size: int | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
        *,
        kv_dtype: torch.dtype | str | Mapping[Any, Any] = "auto",
        fixed_shapes: bool = False,
    ) -> None:
        sizes = {"max_cache_len": max_cache_len, "max_batch_size": max_batch_size}
        checked = Settings.of(sizes | {"dtype": dtype or "auto", "kv_dtype": kv_dtype})
        if not isinstance(config, PreTrainedConfig):
            raise UsageError(f"a cache needs the model's config, not a {type(config).__name__}")
        config = config.get_text_config(decoder=True)
        layers = default_layers(config)
        storage_device = None if device is None else torch.device(device)
        default_dtype = None if checked.dtype == "auto" else getattr(torch, checked.dtype)
        dtypes = dtypes_by_layer(checked.kv_dtype, config.num_hidden_layers, default_dtype)
        for index, layer in enumerate(layers):
            if is_plain_attention(layer):
                storage = StorageSettings(checked.max_cache_len, checked.max_batch_size, dtypes[index], storage_device)
                layers[index] = PaddedLayer(storage, getattr(layer, "sliding_window", None), fixed_shapes)
            elif has_keys(layer):
                raise UnsupportedModelError(f"lamina.Cache lacks this model's {type(layer).__name__}; use lamina.load")
        super().__init__(layers=layers)
        if checked.max_batch_size:
            for layer in layers:
                if isinstance(layer, PaddedLayer):
                    layer.lazy_initialization(*_expected_entries(config, checked.max_batch_size))


def _expected_entries(config: PreTrainedConfig, batch_size: int) -> tuple[Tensor, Tensor]:
    """Keys and values of no tokens. A layer allocates again if its first real ones differ, as sharded heads do."""
    if getattr(config, "kv_lora_rank", None):  # MLA caches the latent as its keys, and the RoPE key as its values.
        num_heads = 1
        key_dim = config.kv_lora_rank
        value_dim = config.qk_rope_head_dim
    else:
        num_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        key_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        value_dim = key_dim
    dtype = getattr(config, "dtype", None)
    keys = torch.empty(batch_size, num_heads, 0, key_dim, dtype=dtype)
    values = torch.empty(batch_size, num_heads, 0, value_dim, dtype=dtype)
    return keys, values


def _flatten(cache: Cache) -> tuple[list[Any], list[Any]]:
    """For torch.export: the tensors, and a context that must stay equal from one step to the next."""
    if not all(isinstance(layer, PaddedLayer) and layer.is_initialized for layer in cache.layers):
        raise UsageError("only a filled cache of attention layers can be exported; run the prompt through it first")
    tensors = [layer.tensors() for layer in cache.layers]
    context = [(layer.settings, layer.window, layer.is_ring, layer.batch_size) for layer in cache.layers]
    return [tensors], context


def _flatten_with_keys(cache: Cache) -> tuple[list[tuple[Any, Any]], list[Any]]:
    [tensors], context = _flatten(cache)
    return [(pytree.GetAttrKey("tensors"), tensors)], context


def _unflatten(children: Any, context: list[Any]) -> Cache:
    [tensors] = children
    layers = [
        PaddedLayer.from_tensors(layer_tensors, *layer_context)
        for layer_tensors, layer_context in zip(tensors, context, strict=True)
    ]
    cache = Cache.__new__(Cache)  # `Cache.__init__` needs a config.
    cache_utils.Cache.__init__(cache, layers=layers)
    return cache


pytree.register_pytree_node(
    Cache, _flatten, _unflatten, serialized_type_name="lamina.Cache", flatten_with_keys_fn=_flatten_with_keys
)
