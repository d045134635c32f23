"""A model's step over one cache, captured once and replayed from then on.

No graph may refer to its `KVCache`, only to the layers: the runner drops a cache's graphs when that is freed.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.base import Backend
from lamina.backends.graph import Graph, Stage
from lamina.cache import KVCache, LayerCache
from lamina.models.base import Decoder
from lamina.runner.inputs import GraphKey, InputBuffers, ScheduledSequence


class PaddedGraph:
    """For a back end with static shapes. The dummy sequence pads each step, and is all that a capture runs on."""

    def __init__(self, model: Decoder, backend: Backend, cache: KVCache, key: GraphKey) -> None:
        if cache.dummy_slot is None:
            raise ValueError("padded steps need a cache with a dummy slot; lay it out with Backend.cache_layout")
        self._dummy_slot = cache.dummy_slot
        self._buffers = InputBuffers(key, backend.device)
        self._buffers.fill([], self._dummy_slot)
        if backend.compiler:
            stages = stages_by_layer(model, self._buffers, cache.layers)
        else:
            stages = [partial(_run_model, model, self._buffers, cache.layers)]
        self._graph = backend.capture(stages, [self._buffers.token_ids], batch_invariant=key.batch_invariant)

    def run(self, sequences: Sequence[ScheduledSequence], token_ids: Tensor | None = None) -> Tensor:
        num_tokens, num_logits = self._buffers.fill(sequences, self._dummy_slot)
        if token_ids is not None:
            self._buffers.token_ids[:num_tokens].copy_(token_ids)
        return self._graph.replay(num_tokens)[:num_logits]


class UnpaddedGraph:
    """For a back end whose graphs take any number of tokens. The head has its own, since it runs on only some."""

    def __init__(self, model: Decoder, backend: Backend, cache: KVCache, key: GraphKey) -> None:
        self._model = model
        self._buffers = InputBuffers(key, backend.device)
        self._capture = partial(backend.capture, static=False, batch_invariant=key.batch_invariant)
        # With room for every token's logits, a replay may still want only some, so the head's graph selects them.
        self._head_selects = key.num_logits == key.num_tokens
        wanted = None if self._head_selects else self._buffers.logits_indices
        run_layers = partial(_run_layers, model, self._buffers, cache.layers, wanted)
        self.layers_graph = self._capture([run_layers], [self._buffers.token_ids])
        self.head_graph: Graph | None = None

    def run(self, sequences: Sequence[ScheduledSequence]) -> Tensor:
        num_tokens, num_logits = self._buffers.fill(sequences)
        hidden = self.layers_graph.replay(num_tokens)
        if not num_logits:
            return torch.empty(0, self._model.vocab_size)
        if self.head_graph is None:
            if self._head_selects:
                self.head_graph = self._capture(
                    [partial(_run_head, self._model, hidden)], [self._buffers.logits_indices]
                )
            else:
                self.head_graph = self._capture([self._model.logits], [hidden])
        return self.head_graph.replay(num_logits)[:num_logits]


def stages_by_layer(model: Decoder, buffers: InputBuffers, caches: Sequence[LayerCache]) -> list[Stage]:
    """For a compiler. Each has a batch of its own, so that none depends on what another left in `batch.shared`."""
    if model.layers_share_results:
        return [partial(_run_model, model, buffers, caches)]
    layers = [
        partial(block, batch=buffers.batch(), cache=cache) for block, cache in zip(model.blocks, caches, strict=True)
    ]
    return [
        lambda _: model.embed(buffers.batch()),
        *layers,
        lambda hidden: _run_head(model, hidden, buffers.logits_indices),
    ]


def _run_model(model: Decoder, buffers: InputBuffers, caches: Sequence[LayerCache], token_ids: Tensor) -> Tensor:
    return model.run(buffers.batch(), caches, buffers.logits_indices)


def _run_layers(
    model: Decoder, buffers: InputBuffers, caches: Sequence[LayerCache], wanted: Tensor | None, token_ids: Tensor
) -> Tensor:
    return model(buffers.batch(), caches, wanted)


def _run_head(model: Decoder, hidden: Tensor, logits_indices: Tensor) -> Tensor:
    return model.logits(ops.select(hidden, logits_indices))
