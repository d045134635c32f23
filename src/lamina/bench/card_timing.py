"""Times work on a GPU with CUDA events, and names it for Nsight with NVTX ranges."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lamina.bench.profile import Site, Timeline
from lamina.cache import KVCache
from lamina.models.base import Model
from lamina.ops.card import Card
from lamina.ops.dispatch import Forms, Op
from lamina.runner import GraphKey, ScheduledSequence
from lamina.runner.captured import CapturedGraph, Capturer, CardRunner
from lamina.runner.runner import Replayable


class CudaTimer:
    """The card's time between entering and leaving. Made during a capture, it times the graph's latest replay."""

    def __init__(self, name: str) -> None:
        self._name, external = name, torch.cuda.is_current_stream_capturing()
        self._start, self._end = (torch.cuda.Event(enable_timing=True, external=external) for _ in range(2))

    def __enter__(self) -> "CudaTimer":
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


class StepClock:
    """The card's time in a generation's steps. The rest of the wall time is the host's."""

    def __init__(self) -> None:
        self._laps: dict[str, list[CudaTimer]] = {"prefill": [], "decode": []}
        self.samples: dict[str, list[float]] = {}  # milliseconds, for each generation that was kept

    @contextmanager
    def timing(self, feeds: Sequence[ScheduledSequence]) -> Iterator[None]:
        phase = "prefill" if feeds[0].start < feeds[0].prompt_length else "decode"
        with CudaTimer(phase) as lap:
            yield
        self._laps[phase].append(lap)

    @contextmanager
    def generation(self) -> Iterator[None]:
        self._laps = {phase: [] for phase in self._laps}
        with CudaTimer("iteration"):
            yield
        for phase, laps in self._laps.items():
            self.samples.setdefault(f"{phase}_device_times", []).append(1000 * sum(lap.seconds for lap in laps))


class TimedForms(Forms):
    def __init__(self, forms: Forms, timeline: Timeline) -> None:
        super().__init__(forms.by_op)
        self._timeline, self._laps = timeline, list[tuple[Site, CudaTimer]]()

    def running(self) -> AbstractContextManager[None]:
        self._laps = []
        return super().running()

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = self._timeline.site(op, args)
        with CudaTimer(f"{site.module}: {site.op}") as lap:
            self._laps.append((site, lap))
            return super().call(op, args, kwargs)

    def report(self, started: float) -> None:
        """Notes the ops of the latest run or replay."""
        torch.cuda.synchronize()
        self._timeline.note([site for site, _ in self._laps], started, [lap.seconds for _, lap in self._laps])


class TimedCardRunner(CardRunner):
    def __init__(self, model: Model, card: Card) -> None:
        super().__init__(model, card)
        self.timeline = Timeline(model)

    def run(
        self, cache: KVCache, feeds: Sequence[ScheduledSequence], shape: GraphKey, recorded: bool = False
    ) -> Tensor:
        started, logits = time.perf_counter(), super().run(cache, feeds, shape, recorded)
        self._latest.report(started)
        return logits

    def _forms(self, padded: bool) -> Forms:
        self._latest = TimedForms(super()._forms(padded), self.timeline)
        return self._latest

    def _graph(self, cache: KVCache, shape: GraphKey) -> Replayable:
        graph = super()._graph(cache, shape)
        assert isinstance(graph, CapturedGraph)
        assert isinstance(graph.forms, TimedForms)
        self._latest = graph.forms
        return graph


class CardSlices:
    """Runs the copies of a slice. Events between ops cost time, so the profile comes from runs of its own."""

    def __init__(
        self, card: Card, timeline: Timeline, forward: Callable[[int], Tensor], padded: bool, captured: bool
    ) -> None:
        self._new_forms, self._timeline, self._forward = partial(card.forms, padded), timeline, forward
        self._capturer = Capturer(card.device) if captured and card.captures else None
        self._runs: dict[tuple[int, bool], tuple[Forms, Callable[[], Tensor]]] = {}

    def time(self, copy: int) -> tuple[float, Tensor]:
        _, run = self._prepared(copy, profiled=False)
        with CudaTimer("slice") as lap:
            output = run()
        return lap.seconds, output

    def profile(self, copy: int) -> None:
        forms, run = self._prepared(copy, profiled=True)
        assert isinstance(forms, TimedForms)
        run()
        forms.report(time.perf_counter())

    def _prepared(self, copy: int, profiled: bool) -> tuple[Forms, Callable[[], Tensor]]:
        def run() -> Tensor:
            with forms.running():
                return self._forward(copy)

        def replay() -> Tensor:
            graph.replay()
            return output

        if (copy, profiled) not in self._runs:
            forms = TimedForms(self._new_forms(), self._timeline) if profiled else self._new_forms()
            if self._capturer:
                graph, output = self._capturer.capture(run)
            self._runs[copy, profiled] = forms, replay if self._capturer else run
        return self._runs[copy, profiled]
