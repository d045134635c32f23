"""Times every op of the steps that really run, and says which module called it."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from lamina.cache import CacheLayout
from lamina.layers.cost import Cost, Layer, Work
from lamina.models.base import Decoder, Model
from lamina.ops import PackedWeight
from lamina.ops.arena import Arena
from lamina.ops.dispatch import Op, executing
from lamina.ops.native import Kernels
from lamina.ops.recording import PythonPiece, Recording
from lamina.ops.tape import Batch, Tape
from lamina.runner import ModelRunner

# A module's bytes and FLOPs are booked on the one of these that it calls.
MAIN_OPS = {"linear", "gated_linear", "grouped_linear", "attention", "experts", "norm", "embedding", "route"}
OUTSIDE = {"layer": None, "module": "host", "op": "python"}  # whatever lies between the ops, sampling included


class Site(NamedTuple):
    layer: int | None
    module: str
    op: str


class Event(NamedTuple):
    site: Site
    start: float  # seconds, on `time.perf_counter`
    seconds: float


class Timeline:
    def __init__(self, model: Model, layer_indices: Sequence[int] | None = None) -> None:
        self._notes: list[tuple[Sequence[Site], float, Sequence[float]]] = []
        self._seen: set[Site] = set()
        self._model, self._places = model, dict[nn.Module, tuple[int | None, str]]()
        self._layer_indices = layer_indices
        self._matrices: dict[Site, PackedWeight] = {}  # for modules that do not count their own cost
        for name, module in model.named_modules():
            parts = name.split(".")
            depth = next(
                (i for i, part in enumerate(parts) if part.isdigit() and parts[i - 1] in ("layers", "h")), None
            )
            if depth is None:
                self._places[module] = None, name.removeprefix("wrapped.") or "model"
            else:
                self._places[module] = self._layer(int(parts[depth])), ".".join(parts[depth + 1 :]) or "block"

    def note(self, sites: Sequence[Site], start: float, seconds: Sequence[float]) -> None:
        """Of ops that ran back to back. It only keeps them: the step is still being timed."""
        self._notes.append((sites, start, seconds))

    @contextmanager
    def timing(self, site: Site) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.note([site], start, [time.perf_counter() - start])

    def take_events(self) -> list[Event]:
        notes, self._notes = self._notes, []
        return [
            Event(*event)
            for sites, start, seconds in notes
            for event in zip(sites, accumulate(seconds, initial=start), seconds, strict=False)
        ]

    def site(self, op: Op[..., Any], args: tuple[Any, ...]) -> Site:
        """Asks the call stack for the innermost module. Hooks would slow the runs that are not profiled."""
        frame: Any = sys._getframe(2)
        while frame and not (frame.f_code.co_name == "forward" and frame.f_locals.get("self") in self._places):
            frame = frame.f_back
        site = Site(*(self._places[frame.f_locals["self"]] if frame else (None, "model")), op.name)
        if not self._model.written_in_ops and op.name == "linear":
            self._matrices[site] = args[1]
        self._seen.add(site)
        return site

    def costs(self, work: Work, layout: CacheLayout) -> dict[Site, Cost]:
        sites, model = {site for site in self._seen if site.op in MAIN_OPS}, self._model
        last = Work([run[-1:] for run in work.runs])
        if not isinstance(model, Decoder):
            tokens = {site: last.tokens if "head" in site.module else work.tokens for site in self._matrices}
            return {s: Cost(m.nbytes, 2 * tokens[s] * m.outputs * m.inputs) for s, m in self._matrices.items()}
        ending = {*model.norm.modules(), *model.head.modules()}
        by_place = {
            place: module.own_cost(last if module in ending else work)
            for module, place in reversed(self._places.items())  # Of a layer's copies, the first counts.
            if isinstance(module, Layer)
        }
        cache = {
            self._layer(index): Cost(sum(spec.bytes_touched(run, dtype) for run in work.runs))
            for index, (spec, dtype) in enumerate(zip(layout.specs, layout.dtypes, strict=True))
        }
        return {
            site: by_place.get((site.layer, site.module), Cost())
            + (cache[site.layer] if site.op == "attention" else Cost())
            for site in sites
        }

    def _layer(self, position: int) -> int | None:
        return self._layer_indices[position] if self._layer_indices else position


class Tally:
    """Seconds by site, in the order first seen, and the wall time that they fell in."""

    def __init__(self) -> None:
        self.seconds: dict[Site, float] = defaultdict(float)
        self.wall, self.steps = 0.0, 0

    def add(self, events: Sequence[Event], wall: float, steps: int) -> None:
        for event in events:
            self.seconds[event.site] += event.seconds
        self.wall, self.steps = self.wall + wall, self.steps + steps

    def rows(self, costs: Mapping[Site, Cost]) -> list[dict[str, Any]]:
        """For the mean step. No two overlap, and they add up to its wall time."""
        if not self.steps:
            return []
        rows = [
            site._asdict() | {"time_us": 1e6 * seconds / self.steps} | vars(costs.get(site, Cost()))
            for site, seconds in self.seconds.items()
        ]
        if (outside := self.wall - sum(self.seconds.values())) > 1e-9:
            rows.append(OUTSIDE | {"time_us": 1e6 * outside / self.steps} | vars(Cost()))
        return rows


class TimedOps:
    """Runs ops one by one, on a tape or on their references."""

    def __init__(self, timeline: Timeline, tape: Tape | None) -> None:
        self._timeline, self._tape = timeline, tape

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with executing(None), self._timeline.timing(self._timeline.site(op, args)):
            return self._tape.call(op, args, kwargs) if self._tape else op.reference(*args, **kwargs)


class TimedBatch(Batch):
    """Times its native entries, and the ops that run in Python between them."""

    timeline: Timeline

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._sites: list[Site] = []  # of each entry
        self._python_sites: list[Site] = []

    def on(self, timeline: Timeline) -> Self:
        self.timeline = timeline
        return self

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._site = self.timeline.site(op, args)
        return super().call(op, args, kwargs)

    def add(self, entry: Any) -> None:
        super().add(entry)
        self._sites.append(self._site)

    def _run_entries(self, entries: range, timed: bool = True) -> list[float]:
        start, seconds = time.perf_counter(), super()._run_entries(entries, timed=True)
        self.timeline.note(self._sites[entries.start : entries.stop], start, seconds)
        return seconds

    def _call_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._catch_up()
        self._python_sites.append(self._site)
        with self.timeline.timing(self._site):
            return super()._call_reference(op, args, kwargs)


class TimedRecording(TimedBatch, Recording):
    def replay(self, live: int) -> None:
        self._coming = iter(self._python_sites)
        super().replay(live)

    def _run_python(self, piece: PythonPiece) -> None:
        with self.timeline.timing(next(self._coming)):
            super()._run_python(piece)


def timed_step(timeline: Timeline, model: Model, kernels: Kernels | None, arena: Arena) -> AbstractContextManager[None]:
    """Runs the ops inside it as a step that is not recorded does."""
    if kernels and model.written_in_ops:
        return TimedBatch(kernels, arena).on(timeline).running()
    return executing(TimedOps(timeline, Tape(kernels, arena) if kernels else None))


class TimedRunner(ModelRunner):
    def __init__(self, model: Model, kernels: Kernels | None) -> None:
        super().__init__(model, kernels)
        self.timeline = Timeline(model)

    def _executing(self, kernels: Kernels | None) -> AbstractContextManager[None]:
        return timed_step(self.timeline, self.model, kernels, self._arena)

    def _recording(self, kernels: Kernels, inputs: Sequence[Tensor]) -> Recording:
        return TimedRecording(kernels, inputs).on(self.timeline)


def chrome_trace(events: Sequence[Event], process: int = 0) -> list[dict[str, Any]]:
    """For chrome://tracing or Perfetto."""
    return [
        {
            "name": event.site.op,
            "cat": event.site.module,
            "ph": "X",
            "pid": process,
            "tid": 0,
            "args": event.site._asdict(),
        }
        | {"ts": 1e6 * (event.start - events[0].start), "dur": 1e6 * event.seconds}
        for event in events
    ]
