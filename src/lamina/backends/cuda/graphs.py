"""CUDA graphs, and the memory pool that they share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor

from lamina.backends.cuda.timing import CudaDispatcher
from lamina.utils.startup import gc_paused


class GraphPool:
    """Its graphs share their memory, so replaying one may overwrite the result of another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # PyTorch frees a pool with its last graph.

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """On the capture's stream, because libraries set themselves up for each stream."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    @contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        sibling = next(iter(self._graphs), None)
        pool = sibling.pool() if sibling else None
        # Garbage-collecting an old graph, or another thread's use of the GPU, would otherwise abort the capture.
        with (
            gc_paused(),
            _cublas_workspace_in_pool(),
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            yield
        self._graphs.add(graph)


class CudaGraph:
    def __init__(self, pool: GraphPool, run: Callable[[], Tensor], dispatcher: CudaDispatcher) -> None:
        """Calls `run` twice: to warm up, and to capture."""
        with pool.warming_up(), dispatcher.unprofiled().running():
            run()
        self._graph = torch.cuda.CUDAGraph()
        self._dispatcher = dispatcher
        self._run = run  # It holds the tensors whose addresses the graph has.
        with pool.capturing(self._graph), dispatcher.running():
            self._output = run()

    def replay(self, num_tokens: int) -> Tensor:
        started = time.perf_counter()
        self._graph.replay()
        self._dispatcher.report_times(started)
        return self._output


@contextmanager
def _cublas_workspace_in_pool() -> Iterator[None]:
    """Outside the pool, freeing one graph would free the workspace under the others."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
