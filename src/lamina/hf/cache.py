"""The only module that knows how transformers' models talk to their caches."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree
from transformers import PreTrainedConfig, cache_utils

from lamina.cache.attention import AttentionCache, AttentionSpec
from lamina.cache.layer import LayerCache, LayerSpec
from lamina.cache.state import StateCache, StateSpec, tensors_in
from lamina.config import Settings
from lamina.errors import UnsupportedModelError, UsageError
from lamina.hf.padded_layer import BatchLayer, BatchSettings
from lamina.ops import AttentionWindow
from lamina.ops.kv_formats import decode, dtypes_by_layer, encode
from lamina.ops.step import Run


def _own_layers(config: PreTrainedConfig) -> list[Any]:
    """What transformers would use, from which each layer's kind can be read."""
    return cache_utils.DynamicCache(config=config).layers


def _is_attention(layer: Any) -> bool:
    return type(layer) in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def _has_no_keys(layer: Any) -> bool:
    return not isinstance(layer, cache_utils.CacheLayerMixin)


class _Layer(BatchLayer, cache_utils.CacheLayerMixin):
    keys = values = None  # type: ignore[assignment]

    is_sliding = property(lambda self: self.window is not None)
    is_compileable = property(lambda self: self.has_fixed_shapes)
    is_croppable = property(lambda self: not self.is_ring)
    max_cache_len = property(lambda self: self.get_max_length())

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.allocate(key_states, value_states)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.append(key_states, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.span(query_length)

    def get_seq_length(self) -> int | Tensor:
        if is_compiling() or not self.cumulative_length.is_cpu:
            return self.cumulative_length.clone() if self.is_initialized else 0
        return self.length

    def get_max_length(self) -> int:
        return self.settings.capacity or -1

    def reset(self) -> None:
        self.clear()

    def crop(self, tokens: int) -> None:
        """Removes -`tokens` from the end; or, if that is positive, keeps so many."""
        if tokens:
            self.shorten(min(tokens, self.length) if tokens > 0 else max(0, self.length + tokens))

    def activate_past_recording(self, **_: Any) -> None:
        self.unwind()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.select(torch.arange(self.batch_size).repeat_interleave(repeats))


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
        given = Settings.of(sizes | {"dtype": dtype or "auto", "kv_dtype": kv_dtype})
        if not isinstance(config, PreTrainedConfig):
            raise UsageError(f"a cache needs the model's config, not a {type(config).__name__}")
        config = config.get_text_config(decoder=True)
        layers, place = _own_layers(config), None if device is None else torch.device(device)
        dtypes = dtypes_by_layer(given.kv_dtype, config.num_hidden_layers, getattr(torch, given.dtype, None))
        for index, own in enumerate(layers):
            if _is_attention(own):
                settings = BatchSettings(given.max_cache_len, given.max_batch_size, dtypes[index], place)
                layers[index] = _Layer(settings, getattr(own, "sliding_window", None), fixed_shapes)
            elif not _has_no_keys(own):
                raise UnsupportedModelError(f"lamina.Cache lacks this model's {type(own).__name__}; use lamina.load")
        super().__init__(layers=layers)
        for layer in layers if given.max_batch_size else ():
            if isinstance(layer, _Layer):
                layer.allocate(*_likely_entries(config, given.max_batch_size or 1))


def _likely_entries(config: PreTrainedConfig, rows: int) -> tuple[Tensor, Tensor]:
    """A guess. A layer allocates again if its first real entries differ, as sharded heads do."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dims = 2 * [getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads]
    if getattr(config, "kv_lora_rank", None):
        heads, dims = 1, [config.kv_lora_rank, config.qk_rope_head_dim]
    keys, values = (torch.empty(rows, heads, 0, dim, dtype=getattr(config, "dtype", None)) for dim in dims)
    return keys, values


def _flatten(cache: Cache) -> tuple[list[Tensor], list[Any]]:
    """For torch.export, to which a cache is its tensors. What a step changes beside them is left out."""
    if not all(isinstance(layer, _Layer) and layer.is_initialized for layer in cache.layers):
        raise UsageError("only a filled cache of attention layers can be exported; run the prompt through it first")
    shapes = [(layer.settings, layer.window, layer.is_ring, layer.batch_size) for layer in cache.layers]
    return [[layer.tensors() for layer in cache.layers]], shapes  # type: ignore[list-item]


def _unflatten(children: Any, shapes: list[Any]) -> Cache:
    cache, [tensors], layers = Cache.__new__(Cache), children, []
    for own, (settings, window, is_ring, rows) in zip(tensors, shapes, strict=True):
        layers.append(_Layer(settings, window, fixed_shapes=True))
        layers[-1].adopt(own, is_ring, rows)
    cache_utils.Cache.__init__(cache, layers=layers)
    return cache


def _flatten_with_keys(cache: Cache) -> tuple[list[tuple[Any, Any]], list[Any]]:
    [tensors], shapes = _flatten(cache)
    return [(pytree.GetAttrKey("tensors"), tensors)], shapes


pytree.register_pytree_node(
    Cache, _flatten, _unflatten, serialized_type_name="lamina.Cache", flatten_with_keys_fn=_flatten_with_keys
)


class _RowsLayer(cache_utils.CacheLayerMixin):
    """Some rows of one of the engine's layers, for one step, padded on the left to one length."""

    is_sliding = property(lambda self: self._cache.reach.limit is not None)

    def __init__(self, cache: AttentionCache, runs: Sequence[Run]) -> None:
        super().__init__()
        self._cache, self._runs, self.is_initialized = cache, runs, True
        self._length = max(run.positions.start for run in runs)
        self._first = cache.reach.first_visible(self._length)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None: ...

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        past, seen = self._length - self._first, []
        self._cache.observe(key_states, value_states)
        for store, new in ((self._cache.kv.keys, key_states), (self._cache.kv.values, value_states)):
            padded = new.new_zeros(*new.shape[:2], past + new.shape[2], new.shape[3])
            padded[:, :, past:] = decode(*encode(new, store.data.dtype, store.fixed_scale))
            for index, run in enumerate(self._runs):
                start, held = run.positions.start, min(past, run.positions.start)
                padded[index, :, past - held : past] = store.read(
                    run.row, torch.arange(start - held, start) % store.slots
                )
                kept = run.positions[-store.slots :]
                store.write(run.row, torch.tensor(kept) % store.slots, new[index, :, -len(kept) :].transpose(0, 1))
            seen.append(padded)
        self.keys, self.values = seen
        self._length += key_states.shape[2]
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length - self._first, self._first

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1


class StepCache(cache_utils.Cache):
    """What a transformers model sees of the engine's cache while it runs some rows. `finish` stores their states."""

    def __init__(self, config: PreTrainedConfig, caches: Sequence[LayerCache], runs: Sequence[Run]) -> None:
        self._caches, self._runs = caches, runs
        self._length = max(run.positions.start for run in runs)
        fresh, layers = _own_layers(config) if not self._length else None, []
        for index, cache in enumerate(caches):
            if isinstance(cache, AttentionCache):
                layers.append(_RowsLayer(cache, runs))
            elif isinstance(cache, StateCache):
                layers.append(fresh[index] if fresh else _joined([cache.states[run.row] for run in runs]))
        super().__init__(layers=layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length if _has_no_keys(self.layers[layer_idx]) else super().get_seq_length(layer_idx)

    def finish(self) -> None:
        for cache, layer in zip(self._caches, self.layers, strict=True):
            for index, run in enumerate(self._runs if isinstance(cache, StateCache) else ()):
                cache.states[run.row] = layer if len(self._runs) == 1 else _row(layer, index)  # type: ignore[attr-defined]


def _joined(states: list[Any]) -> Any:
    """One state for a batch. Whatever has no batch dimension is taken from the first."""
    if len(states) == 1:
        return states[0]
    joined = copy.copy(states[0])
    fields = pytree.tree_map(lambda *parts: torch.cat(parts) if _is_batched(parts[0]) else parts[0], *map(vars, states))
    vars(joined).update(fields)
    return joined


def _row(state: Any, index: int) -> Any:
    def cut(tensor: Tensor) -> Tensor:
        return (tensor[index : index + 1] if _is_batched(tensor) else tensor).clone()

    row = copy.copy(state)
    vars(row).update(pytree.tree_map_only(Tensor, cut, vars(state)))
    return row


def _is_batched(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def observed_specs(config: PreTrainedConfig, run: Any) -> list[LayerSpec]:
    """What each layer needs, from what it stores when `run(cache, tokens)` calls the model."""
    short, long = (cache_utils.DynamicCache(config=config) for _ in range(2))
    run(short, 2)
    run(long, 4)
    specs: list[LayerSpec] = []
    for before, layer in zip(short.layers, long.layers, strict=True):
        keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
        if _is_attention(layer) and keys is not None and values is not None and keys.shape[1] == values.shape[1]:
            reach = AttentionWindow(
                window=getattr(layer, "sliding_window", None)
            )  # A chunk lies within a window of its size.
            specs.append(AttentionSpec(keys.shape[1], keys.shape[3], values.shape[3], reach))
        else:
            two, four = (sum(tensor.nbytes for tensor in tensors_in(state)) for state in (before, layer))
            specs.append(StateSpec(row_bytes=max(0, 2 * two - four), token_bytes=(four - two) // 2))
    return specs
