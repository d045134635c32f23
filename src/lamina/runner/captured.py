"""Steps on a GPU. Decode steps are padded to a bucket, and each bucket is captured once as a CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from lamina.cache import KVCache, LayerCache
from lamina.models.base import Decoder, Model
from lamina.ops.card import Card
from lamina.ops.dispatch import Forms
from lamina.ops.native import Kernels
from lamina.runner.compiled import CompiledGraph, Compiler
from lamina.runner.feeds import GraphKey, InputBuffers, ScheduledSequence
from lamina.runner.runner import ModelRunner, Replayable
from lamina.utils.startup import without_collection


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Puts cuBLAS's workspace in the graphs' pool. Outside it, ending one graph would free it under the others."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class Capturer:
    """Its graphs share one pool of memory, so replaying one may overwrite the result of another."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._living: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # A pool ends with its last graph.

    def capture(self, work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """The tensor holds the result after each replay. `work` first runs once: libraries set themselves up then."""
        current, graph = torch.cuda.current_stream(self._device), torch.cuda.CUDAGraph()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            work()
        current.wait_stream(self._stream)
        sharer = next(iter(self._living), None)
        # Collecting an old graph, or another thread's use of the card, would otherwise spoil the capture.
        with (
            without_collection(),
            _own_workspaces(),
            torch.cuda.graph(graph, sharer.pool() if sharer else None, self._stream, capture_error_mode="thread_local"),
        ):
            result = work()
        self._living.add(graph)
        return graph, result


class CapturedGraph:
    def __init__(
        self, buffers: InputBuffers, compute: Callable[[Sequence[LayerCache]], Tensor], forms: Forms, capturer: Capturer
    ) -> None:
        self._buffers, self._compute, self.forms, self._capturer = buffers, compute, forms, capturer
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def run(self, feeds: Sequence[ScheduledSequence], caches: Sequence[LayerCache]) -> Tensor:
        _, outputs = self._buffers.fill(feeds, padded=True)
        graph, logits = self._captured = self._captured or self._capturer.capture(partial(self._compute, caches))
        graph.replay()
        return logits[:outputs]


class CardRunner(ModelRunner):
    step_tokens, max_graphs = 2048, 64

    def __init__(self, model: Model, card: Card, compiler: Compiler | None = None) -> None:
        super().__init__(model, None, compiler)
        self.card, self._capturer = card, Capturer(card.device)
        self.around_step: Callable[[Sequence[ScheduledSequence]], AbstractContextManager[object]] = (
            nullcontext  # for benchmarks
        )

    @property
    def pads(self) -> bool:
        return self.card.captures

    def run(
        self, cache: KVCache, feeds: Sequence[ScheduledSequence], shape: GraphKey, recorded: bool = False
    ) -> Tensor:
        with torch.cuda.device(self.card.device), self.around_step(feeds):
            return super().run(cache, feeds, shape, recorded)

    def _forms(self, padded: bool) -> Forms:
        return self.card.forms(padded)

    def _executing(self, kernels: Kernels | None) -> AbstractContextManager[None]:
        return self._forms(padded=False).running()

    def _new_graph(self, model: Decoder, shape: GraphKey) -> Replayable:
        buffers, forms = InputBuffers(shape, self.card.device), self._forms(padded=True)

        def compute(caches: Sequence[LayerCache]) -> Tensor:
            with forms.running():
                return model.run(buffers.step(), caches, buffers.outputs)

        compiled = self.compiler and CompiledGraph(model, buffers, self.compiler, forms)
        return CapturedGraph(buffers, compiled.compute if compiled else compute, forms, self._capturer)
