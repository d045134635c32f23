"""Times work on a GPU with CUDA events, and names it for Nsight with NVTX ranges."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from lamina.backends.dispatch import Dispatcher, Profiler


class CudaTimer:
    """Made during a capture, it times the graph's latest replay."""

    def __init__(self, name: str) -> None:
        self._name = name
        in_graph = torch.cuda.is_current_stream_capturing()
        self._start = torch.cuda.Event(enable_timing=True, external=in_graph)
        self._end = torch.cuda.Event(enable_timing=True, external=in_graph)

    def __enter__(self) -> Self:
        torch.cuda.nvtx.range_push(self._name)
        self._start.record()
        return self

    def __exit__(self, *_: object) -> None:
        self._end.record()
        torch.cuda.nvtx.range_pop()

    @property
    def seconds(self) -> float:
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


class CudaDispatcher(Dispatcher):
    """Reads its ops' times only after the last of them: reading one waits for the GPU."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._timers: list[tuple[Any, CudaTimer]] = []

    def unprofiled(self) -> Self:
        twin = copy.copy(self)
        twin.profiler = None
        return twin

    @contextmanager
    def running(self) -> Iterator[None]:
        started = time.perf_counter()
        self._timers = []
        with super().running():
            yield
        if self._timers and not torch.cuda.is_current_stream_capturing():
            self.report_times(started)

    def report_times(self, started: float) -> None:
        """Gives the profiler those of the latest run or replay."""
        if self.profiler:
            torch.cuda.synchronize()
            sites = [site for site, _ in self._timers]
            self.profiler.record(sites, started, [timer.seconds for _, timer in self._timers])

    @contextmanager
    def _timing(self, profiler: Profiler, site: Any) -> Iterator[None]:
        with CudaTimer(str(site)) as timer:
            self._timers.append((site, timer))
            yield
