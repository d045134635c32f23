"""Runs a model's steps, op by op or as graphs, of which it keeps a bounded number."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lamina.backends import Backend
from lamina.cache import KVCache, LayerCache
from lamina.models.base import Decoder, Model
from lamina.runner.graphs import PaddedGraph, UnpaddedGraph
from lamina.runner.inputs import GraphKey, InputBuffers, ScheduledSequence

MAX_IDLE_SCRATCH_BYTES = 2**29


class ModelRunner:
    def __init__(self, model: Model, backend: Backend) -> None:
        self.model = model
        self.backend = backend.clone()  # with scratch memory and a graph pool of its own
        self.graphs_recorded = 0
        # A graph holds its cache's addresses, so it goes when that cache does. The least recently used is first.
        self.graphs: WeakKeyDictionary[KVCache, OrderedDict[GraphKey, PaddedGraph | UnpaddedGraph]] = (
            WeakKeyDictionary()
        )

    @property
    def can_capture(self) -> bool:
        return self.backend.can_capture and self.model.written_in_ops

    def run(
        self,
        cache: KVCache,
        sequences: Sequence[ScheduledSequence],
        key: GraphKey,
        use_graph: bool = False,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """Appends the sequences to their slots. Returns logits [wanted, vocab], which the next step may overwrite.

        For a padded graph, `token_ids` on the device may replace the sequences' own.
        """
        if any(sequence.end > cache.shape.capacity for sequence in sequences):
            raise ValueError("a sequence must stay within the cache's capacity")
        with torch.no_grad(), self.backend.device_context():
            layers = cache.device_layers({sequence.slot: sequence.end for sequence in sequences})
            if token_ids is not None:
                graph = self._graph(cache, key)
                assert isinstance(graph, PaddedGraph)
                logits = graph.run(sequences, token_ids)
            elif use_graph and self.can_capture:
                logits = self._graph(cache, key).run(sequences)
            else:
                logits = self._run_op_by_op(layers, sequences, key)
            logits = self.model.group.sync_logits(logits)
        self.backend.release_scratch(over_bytes=MAX_IDLE_SCRATCH_BYTES)
        return logits

    def _run_op_by_op(
        self, layers: Iterable[LayerCache], sequences: Sequence[ScheduledSequence], key: GraphKey
    ) -> Tensor:
        buffers = InputBuffers(GraphKey.exact(sequences, key.options), self.backend.device)
        buffers.fill(sequences)
        # A transformers model computes between its ops, and so needs each result at once.
        dispatcher = self.backend.dispatcher(
            batch_invariant=key.batch_invariant, immediate=not self.model.written_in_ops
        )
        with dispatcher.running():
            return self.model.run(buffers.batch(), layers, buffers.logits_indices)

    def _graph(self, cache: KVCache, key: GraphKey) -> PaddedGraph | UnpaddedGraph:
        assert isinstance(self.model, Decoder)
        graphs = self.graphs.setdefault(cache, OrderedDict())
        if key not in graphs:
            if len(graphs) == self.backend.max_graphs:
                graphs.popitem(last=False)
            graph_class = PaddedGraph if self.backend.pads_batches else UnpaddedGraph
            graphs[key] = graph_class(self.model, self.backend, cache, key)
            self.graphs_recorded += 1
        graphs.move_to_end(key)
        return graphs[key]
