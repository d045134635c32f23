"""The engine's KV cache as a transformers model sees it, for one forward pass over some sequences."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import PreTrainedConfig, cache_utils

from lamina.cache import AttentionCache, LayerCache
from lamina.hf.layer_kinds import default_layers, has_keys
from lamina.hf.state import StateCache
from lamina.ops import KVTensor
from lamina.ops.batch import SequenceSpan


class StepCache(cache_utils.Cache):
    """Keys and values go straight to the engine's cache. Other layers' states get there by `save_states`."""

    def __init__(self, config: PreTrainedConfig, caches: Sequence[LayerCache], spans: Sequence[SequenceSpan]) -> None:
        self._caches = caches
        self._spans = spans
        self._past_length = max(span.positions.start for span in spans)
        initial_states = [] if self._past_length else default_layers(config)
        layers: list[Any] = []
        for index, cache in enumerate(caches):
            if isinstance(cache, AttentionCache):
                layers.append(StepAttentionLayer(cache, spans))
            elif initial_states:
                layers.append(initial_states[index])
            else:
                assert isinstance(cache, StateCache)
                layers.append(_concat_states([cache.states[span.slot] for span in spans]))
        super().__init__(layers=layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(layer_idx) if has_keys(self.layers[layer_idx]) else self._past_length

    def save_states(self) -> None:
        for cache, state in zip(self._caches, self.layers, strict=True):
            if isinstance(cache, StateCache):
                for index, span in enumerate(self._spans):
                    cache.states[span.slot] = state if len(self._spans) == 1 else _select_state(state, index)


class StepAttentionLayer(cache_utils.CacheLayerMixin):
    """Some slots of one of the engine's attention layers, left-padded to the length of the longest."""

    def __init__(self, cache: AttentionCache, spans: Sequence[SequenceSpan]) -> None:
        super().__init__()
        self.is_initialized = True
        self.is_sliding = cache.window.max_keys is not None
        self._cache = cache
        self._spans = spans
        self._length = max(span.positions.start for span in spans)
        self._first_visible = cache.window.first_visible(self._length)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The engine has allocated the memory."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._cache.observe(key_states, value_states)
        self.keys = self._append(self._cache.kv.keys, key_states)
        self.values = self._append(self._cache.kv.values, value_states)
        self._length += key_states.shape[2]
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length - self._first_visible, self._first_visible

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1

    def _append(self, cached: KVTensor, new: Tensor) -> Tensor:
        """Stores [batch, heads, tokens, dim], and returns it after the past entries that are still visible."""
        batch_size, heads, tokens, dim = new.shape
        past = self._length - self._first_visible
        padded = new.new_zeros(batch_size, heads, past + tokens, dim)
        padded[:, :, past:] = cached.encode(new).decode()  # Rounded, as later steps will read them.
        for index, span in enumerate(self._spans):
            start = span.positions.start
            count = min(past, start)
            positions = torch.arange(start - count, span.positions.stop, device=new.device)
            padded[index, :, past - count : past] = cached.read(span.slot, positions[:count])
            cached.write(span.slot, positions[count:], new[index])
        return padded


def _concat_states(states: list[Any]) -> Any:
    """One state for a batch. Whatever has no batch dimension is taken from the first."""
    if len(states) == 1:
        return states[0]

    def concat(*parts: Any) -> Any:
        return torch.cat(parts) if _has_batch_dim(parts[0]) else parts[0]

    batched = copy.copy(states[0])
    vars(batched).update(pytree.tree_map(concat, *map(vars, states)))
    return batched


def _select_state(batched: Any, index: int) -> Any:
    """A copy of one sequence's state."""

    def select(tensor: Tensor) -> Tensor:
        return (tensor[index : index + 1] if _has_batch_dim(tensor) else tensor).clone()

    state = copy.copy(batched)
    vars(state).update(pytree.tree_map_only(Tensor, select, vars(batched)))
    return state


def _has_batch_dim(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
