"""Runs a model's steps, and keeps a bounded number of their recordings."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lamina.cache import KVCache, LayerCache
from lamina.models.base import Decoder, Model
from lamina.ops import static
from lamina.ops.arena import Arena
from lamina.ops.dispatch import Forms
from lamina.ops.native import Kernels
from lamina.ops.recording import Recording
from lamina.ops.tape import Batch, Tape
from lamina.runner.compiled import CompiledGraph, Compiler
from lamina.runner.feeds import GraphKey, InputBuffers, ScheduledSequence
from lamina.runner.graph import Graph

MAX_IDLE_BYTES = 2**29


class Replayable(Protocol):
    def run(self, feeds: Sequence[ScheduledSequence], caches: Sequence[LayerCache]) -> Tensor: ...


class ModelRunner:
    step_tokens = 512  # of prefill: enough to keep the matrix kernels busy, and few enough to bound the activations
    max_graphs = 16

    def __init__(self, model: Model, kernels: Kernels | None, compiler: Compiler | None = None) -> None:
        """Without kernels, every op runs on its PyTorch reference."""
        self.model, self.kernels, self.compiler = model, kernels, compiler
        self.graphs_recorded = 0
        self._arena = Arena()  # For steps that are not recorded. Fresh memory would cost each its page faults.
        # A graph holds its cache's addresses, so it goes when that cache does.
        self._graphs: WeakKeyDictionary[KVCache, OrderedDict[GraphKey, Replayable]] = WeakKeyDictionary()

    @property
    def pads(self) -> bool:
        """Whether a recorded step computes all of its shape, however little of that is live."""
        return self.compiler is not None

    @property
    def can_record(self) -> bool:
        return bool(self.kernels or self.pads) and self.model.written_in_ops

    def run(
        self, cache: KVCache, feeds: Sequence[ScheduledSequence], shape: GraphKey, recorded: bool = False
    ) -> Tensor:
        """Appends the feeds to their rows. Returns the logits [outputs, vocab], which the next step may overwrite."""
        if any(feed.start != cache.length(feed.row) or feed.end > cache.extent.capacity for feed in feeds):
            raise ValueError("a feed must continue its row, within the cache's capacity")
        try:
            with torch.no_grad():
                if recorded and self.can_record:
                    logits = self._graph(cache, shape).run(feeds, cache.layers)
                else:
                    logits = self._run_op_by_op(
                        cache, feeds, replace(GraphKey.exact(feeds, shape.options), as_narrow=shape.as_narrow)
                    )
            logits = self.model.group.agreed(logits)
            for feed in feeds:
                cache.append(feed.row, feed.token_ids, feed.prompt_length)
        except BaseException:
            for feed in feeds:  # Some layers may have moved on, and others not.
                cache.crop(feed.row, 0)
            raise
        if self._arena.nbytes > MAX_IDLE_BYTES:
            self.drop_buffers()
        return logits

    def drop_graphs(self) -> None:
        self._graphs.clear()

    def drop_buffers(self) -> None:
        self._arena = Arena()

    def _kernels_for(self, shape: GraphKey) -> Kernels | None:
        return replace(self.kernels, as_narrow=True) if self.kernels and shape.as_narrow else self.kernels

    def _executing(self, kernels: Kernels | None) -> AbstractContextManager[None]:
        if kernels is None:
            return nullcontext()
        return (Batch if self.model.written_in_ops else Tape)(kernels, self._arena).running()

    def _recording(self, kernels: Kernels, inputs: Sequence[Tensor]) -> Recording:
        return Recording(kernels, inputs)

    def _run_op_by_op(self, cache: KVCache, feeds: Sequence[ScheduledSequence], shape: GraphKey) -> Tensor:
        buffers = InputBuffers(shape, cache.layout.device)
        buffers.fill(feeds)
        with self._executing(self._kernels_for(shape)):
            return self.model.run(buffers.step(), cache.on_device([feed.row for feed in feeds]), buffers.outputs)

    def _graph(self, cache: KVCache, shape: GraphKey) -> Replayable:
        assert isinstance(self.model, Decoder)
        graphs = self._graphs.setdefault(cache, OrderedDict())
        if shape not in graphs:
            if len(graphs) == self.max_graphs:
                graphs.popitem(last=False)
            graphs[shape] = self._new_graph(self.model, shape)
            self.graphs_recorded += 1
        graphs.move_to_end(shape)
        return graphs[shape]

    def _new_graph(self, model: Decoder, shape: GraphKey) -> Replayable:
        if self.compiler:
            return CompiledGraph(model, InputBuffers(shape), self.compiler, Forms(static.FORMS))
        kernels = self._kernels_for(shape)
        assert kernels
        return Graph(model, shape, partial(self._recording, kernels))
