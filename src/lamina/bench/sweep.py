"""`lamina bench`: every variant of a model at every shape.

The variants' iterations are interleaved, so that a noisy minute slows them all alike.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lamina.backends import host_backend, process_group
from lamina.bench.describe import describe_model
from lamina.bench.generation_benchmark import GenerationBenchmark
from lamina.bench.machine import measure_machine
from lamina.bench.profile import Event
from lamina.bench.results import Results
from lamina.bench.sweep_writer import SweepWriter
from lamina.bench.workload import Shape, Workload
from lamina.config import Settings
from lamina.errors import LaminaError, RankError, first_line
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import open_model
from lamina.utils import host

Progress = Callable[[str, float], None]  # what is being done, and the share of the work that is finished
# These fail a cell, and the sweep goes on. PyTorch reports a failed allocation as a RuntimeError.
CELL_ERRORS = (LaminaError, MemoryError, RuntimeError)


# Its class and field names are part of a stored digest: see `sweep_writer.sweep_digest`.
@dataclass(frozen=True)
class Sweep:
    model: str
    variants: Sequence[Settings]
    shapes: Sequence[Shape]
    workload: Workload
    inactive: Mapping[str, str] = field(default_factory=dict)  # flags that cannot matter, with the reasons


class SweepRun:
    def __init__(self, sweep: Sweep, path: Path | None = None, progress: Progress = lambda *_: None) -> None:
        self._sweep = sweep
        self._path = path
        self._progress = progress
        self._group = process_group(sweep.variants[0].parallel)
        self.last_benchmark: GenerationBenchmark | None = None
        self.events: dict[int, list[Event]] = {}  # by cell, when profiling

    def run(self) -> Results:
        sweep = self._sweep
        models, refusals = self._open_variants()
        if models:
            backend = next(iter(models.values())).backend
        else:
            backend = host_backend(sweep.variants[0].threads or host.default_threads())
        self._progress("measuring the machine", 0)
        self._group.all_gather(None)  # A barrier: the ranks measure at the same time, as they will run.
        results = Results(kind="bench", machine=measure_machine(backend))
        self._writer = SweepWriter(results, sweep, len(sweep.shapes) * len(sweep.variants), self._path, self._group)
        for variant, refusal in refusals.items():
            for shape_index, shape in enumerate(sweep.shapes):
                settings = {"model": sweep.model} | sweep.variants[variant].model_dump() | asdict(shape)
                self._writer.add(self._cell_index(shape_index, variant), {"settings": settings, "error": refusal})
        while models:
            self._run_every_shape(_pop_those_that_fit(models, backend.free_memory_per_rank(self._group) // 2))
        return results

    def _open_variants(self) -> tuple[dict[int, LoadedModel], dict[int, str]]:
        """The models and the refusals, by variant."""
        models = {}
        errors = {}
        for variant, settings in enumerate(self._sweep.variants):
            self._progress(f"opening {self._sweep.model}", 0)
            try:
                models[variant] = open_model(self._sweep.model, settings, check_memory=False)
            except LaminaError as error:
                errors[variant] = error
        if not models and not self._path:  # With nothing to run or save, the first refusal is all there is to say.
            raise errors[0]
        return models, {variant: str(error) for variant, error in errors.items()}

    def _run_every_shape(self, models: dict[int, LoadedModel]) -> None:
        for shape_index, shape in enumerate(self._sweep.shapes):
            by_cell = {self._cell_index(shape_index, variant): loaded for variant, loaded in models.items()}
            waiting = {index: loaded for index, loaded in by_cell.items() if not self._writer.has(index)}
            while waiting:
                self._run_interleaved(shape, waiting)

    def _run_interleaved(self, shape: Shape, waiting: dict[int, LoadedModel]) -> None:
        """Runs as many of the waiting cells as have room for their caches at once, and removes them from `waiting`."""
        workload = self._sweep.workload
        running: dict[int, GenerationBenchmark] = {}
        self.last_benchmark = None

        def finish(index: int, outcome: dict[str, Any]) -> None:
            running.pop(index, None)
            self._writer.add(index, {"settings": _describe(waiting.pop(index), shape, workload)} | outcome)

        @contextmanager
        def recording_failure(index: int, activity: str, iterations_done: int) -> Iterator[None]:
            share_done = iterations_done / (workload.num_iterations + 1)  # The check counts as one more.
            cells_done = len(self._writer.results.cells) + share_done * len(running)
            self._progress(f"batch {shape.batch_size}: {activity}", cells_done / self._writer.total)
            try:
                yield
            except RankError:
                raise
            except CELL_ERRORS as error:
                finish(index, {"error": first_line(error)})

        for index, loaded in list(waiting.items()):
            with recording_failure(index, "loading and warming up", 0):
                benchmark = GenerationBenchmark(loaded, shape, workload)
                if not running or self._has_room_for(benchmark):
                    benchmark.warm_up()
                    running[index] = benchmark
        for iteration in range(workload.num_iterations):
            for index, benchmark in list(running.items()):
                with recording_failure(index, f"iteration {iteration + 1}", iteration):
                    benchmark.iterate()
        for index, benchmark in list(running.items()):
            with recording_failure(index, "checking", workload.num_iterations):
                result = benchmark.result()
            if index in running:  # It did not fail. Saving stays outside the block: a full disk is no cell's fault.
                finish(index, result | {"inactive": {**self._sweep.inactive, **result["inactive"]}})
                self.last_benchmark = benchmark
                self.events[index] = benchmark.events

    def _has_room_for(self, benchmark: GenerationBenchmark) -> bool:
        needed = benchmark.cache_bytes + self._group.broadcast(benchmark.loaded.weight_store.pending_bytes)
        return needed < benchmark.loaded.free_memory() // 2

    def _cell_index(self, shape_index: int, variant: int) -> int:
        return shape_index * len(self._sweep.variants) + variant


def _pop_those_that_fit(models: dict[int, LoadedModel], free_bytes: int) -> dict[int, LoadedModel]:
    """At least one, and as many more as there is room for."""
    taken: dict[int, LoadedModel] = {}
    for variant, loaded in list(models.items()):
        weight_bytes = loaded.model.group.broadcast(loaded.weight_store.nbytes)
        if not taken or weight_bytes <= free_bytes:
            free_bytes -= weight_bytes
            taken[variant] = models.pop(variant)
    return taken


def _describe(loaded: LoadedModel, shape: Shape, workload: Workload) -> dict[str, Any]:
    """A cell's settings, as they took effect."""
    options = workload.generation_options(shape)
    del options["max_new_tokens"]  # The shape has it, as output_length.
    if workload.bad_words:
        options["bad_words"] = workload.bad_words
    return {
        **describe_model(loaded),
        **asdict(shape),
        "warmup_iterations": workload.warmup_iterations,
        "num_iterations": workload.num_iterations,
        "prompts": "given" if workload.prompts else "random",
        "seed": workload.seed,
        **options,
    }
