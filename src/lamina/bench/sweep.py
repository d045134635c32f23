"""Every variant of a model at every shape. Variants take turns, so that a noisy minute slows them all alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lamina.bench.cell import Cell, describe
from lamina.bench.journal import Journal
from lamina.bench.limits import measure_machine
from lamina.bench.profile import Event
from lamina.bench.results import Results
from lamina.bench.workload import Shape, Workload
from lamina.config import Settings
from lamina.distributed.group import join
from lamina.errors import LaminaError, RankError, first_line
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import open_model
from lamina.utils import host
from lamina.utils.devices import CPU

Progress = Callable[[str, float], None]  # what is being done, and the share of the work that is finished


@dataclass(frozen=True)
class Sweep:
    model: str
    variants: Sequence[Settings]
    shapes: Sequence[Shape]
    workload: Workload
    inactive: Mapping[str, str] = field(default_factory=dict)  # flags that cannot matter, with the reasons


class SweepRun:
    def __init__(self, sweep: Sweep, path: Path | None = None, progress: Progress = lambda *_: None) -> None:
        self._sweep, self._path, self._progress = sweep, path, progress
        self._group = join(sweep.variants[0].parallel)
        self.last_cell: Cell | None = None
        self.events: dict[int, list[Event]] = {}  # by cell, when profiling

    def run(self) -> Results:
        sweep = self._sweep
        models, refusals = self._open_variants()
        threads = sweep.variants[0].threads or host.default_threads()
        self._device = next((loaded.layout.device for loaded in models.values()), CPU)
        self._progress("measuring the machine", 0)
        self._group.gather(None)  # The ranks measure at the same time, as they will run.
        results = Results("bench", measure_machine(threads, self._device))
        self._journal = Journal(results, sweep, len(sweep.shapes) * len(sweep.variants), self._path, self._group)
        for variant, refusal in refusals.items():
            settings = {"model": sweep.model} | sweep.variants[variant].model_dump()
            for place, shape in enumerate(sweep.shapes):
                self._journal.add(self._index(place, variant), {"settings": settings | asdict(shape), "error": refusal})
        while models:
            self._run_together(_take_those_that_fit(models, self._group.free_memory(self._device) // 2))
        return results

    def _open_variants(self) -> tuple[dict[int, LoadedModel], dict[int, str]]:
        """When nothing opens and nothing is to be saved, the first refusal is all there is to say."""
        models, errors = {}, {}
        for variant, settings in enumerate(self._sweep.variants):
            self._progress(f"opening {self._sweep.model}", 0)
            try:
                models[variant] = open_model(self._sweep.model, settings, sized_by_caller=True)
            except LaminaError as error:
                errors[variant] = error
        if not models and not self._path:
            raise errors[0]
        return models, {variant: str(error) for variant, error in errors.items()}

    def _run_together(self, models: dict[int, LoadedModel]) -> None:
        for place, shape in enumerate(self._sweep.shapes):
            waiting = {self._index(place, variant): loaded for variant, loaded in models.items()}
            waiting = {index: loaded for index, loaded in waiting.items() if not self._journal.has(index)}
            while waiting:
                self._take_turns(shape, waiting)

    def _take_turns(self, shape: Shape, waiting: dict[int, LoadedModel]) -> None:
        """Runs as many of the waiting cells as have room for their caches at once."""
        cells: dict[int, Cell] = {}
        self.last_cell, workload = None, self._sweep.workload

        @contextmanager
        def attempt(index: int, doing: str, part: float) -> Iterator[None]:
            done = len(self._journal.results.cells) + part * len(cells)
            self._progress(f"batch {shape.batch_size}: {doing}", done / self._journal.total)
            try:
                yield
            except RankError:
                raise
            except (LaminaError, MemoryError, RuntimeError) as error:  # PyTorch reports a failed allocation so.
                cells.pop(index, None)
                settings = describe(waiting.pop(index), shape, workload)
                self._journal.add(index, {"settings": settings, "error": first_line(error)})

        for index, loaded in list(waiting.items()):
            with attempt(index, "loading and warming up", 0):
                cell = Cell(loaded, shape, workload)
                if (
                    not cells
                    or cell.cache_bytes + self._group.first(loaded.loader.pending_bytes)
                    < self._group.free_memory(self._device) // 2
                ):
                    cell.warm_up()
                    cells[index] = cell
        for iteration in range(workload.num_iterations):
            for index, cell in list(cells.items()):
                with attempt(index, f"iteration {iteration + 1}", iteration / (workload.num_iterations + 1)):
                    cell.iterate()
        for index, cell in list(cells.items()):
            with attempt(index, "checking", workload.num_iterations / (workload.num_iterations + 1)):
                result: dict[str, Any] = cell.result()
            if cells.pop(index, None):
                del waiting[index]
                self._journal.add(index, result | {"inactive": {**self._sweep.inactive, **result["inactive"]}})
                self.last_cell, self.events[index] = cell, cell.events

    def _index(self, place: int, variant: int) -> int:
        return place * len(self._sweep.variants) + variant


def _take_those_that_fit(models: dict[int, LoadedModel], room: int) -> dict[int, LoadedModel]:
    """At least one, and as many more as there is room for."""
    taken: dict[int, LoadedModel] = {}
    for variant, loaded in list(models.items()):
        size = loaded.model.group.first(loaded.loader.nbytes)
        if not taken or size <= room:
            room -= size
            taken[variant] = models.pop(variant)
    return taken
