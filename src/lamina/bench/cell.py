"""One cell of `lamina bench`: a model at one shape, timed through the call that users make."""

import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import psutil

from lamina.api import Engine
from lamina.bench import routing
from lamina.bench.card_timing import StepClock, TimedCardRunner
from lamina.bench.check import Check, check_generation, checkable_steps
from lamina.bench.limits import DriftProbes
from lamina.bench.memory import Allocations, CardAllocations
from lamina.bench.metrics import Timing, samples, speed_metrics
from lamina.bench.profile import Event, Tally, TimedRunner
from lamina.bench.workload import Phases, Shape, Workload
from lamina.engine.sequence import Completion
from lamina.errors import UsageError
from lamina.layers.cost import Work
from lamina.loader.loaded_model import LoadedModel
from lamina.runner.captured import CardRunner

MAX_CELL_TOKENS = 2**26
ROUTED_STEPS = 32  # The experts that decoding hits are counted over this many.
WHOLE_CACHE = {
    "static_shapes": True,
    "reuse_cache": True,
    "bucket_size": -1,
    "bucket_internal": False,
    "reduce_recompile": False,
}


class Cell:
    """Call `warm_up`, then `iterate` for each timed generation, then `result`."""

    def __init__(self, loaded: LoadedModel, shape: Shape, workload: Workload) -> None:
        """Refuses what cannot run, and reads no weights."""
        self._shape, self._workload, probe = shape, workload, Engine(loaded)
        self._call = workload.generation_options(shape) | workload.banned(probe._text)
        self._options = options = probe._options(None, self._call)[0]
        self._rows = shape.batch_size * max(options.num_beams, options.num_return_sequences)
        if self._rows > (loaded.settings.max_batch_size or self._rows):
            raise UsageError(f"this cell has {self._rows} rows, more than max_batch_size; raise or drop that")
        if self._rows * ((shape.input_length or 0) + shape.output_length) > MAX_CELL_TOKENS:
            raise UsageError(f"a cell may hold {MAX_CELL_TOKENS:,} tokens; lower the batch size or the lengths")
        if workload.profile and loaded.compiler:
            raise UsageError("a compiled step has no ops of its own to time; profile mode graph or eager")
        if workload.records_routing and not routing.routers_of(loaded.model):
            raise UsageError("--record-routing needs a mixture of experts in a definition of Lamina's own")
        rows = {"max_batch_size": loaded.settings.max_batch_size or self._rows}  # So that no prompt queues.
        self._loaded = replace(loaded, settings=loaded.settings.model_copy(update=rows))
        runner, self._clock = loaded.new_runner(), StepClock()
        if isinstance(runner, CardRunner):
            runner.around_step = self._clock.timing
        self._engine, self._prompts = Engine(self._loaded, runner), workload.token_ids(shape, probe._text)
        extent = self._engine._request(lambda _: self._prompts, None, self._call).extent
        self.cache_bytes = loaded.layout.device_bytes(extent)
        self.routing: routing.RoutingRecord | None = None
        self.events: list[Event] = []  # of the last profiled generation
        self._completions: list[Completion] = []
        self._timings: list[Timing] = []
        self._tallies, self._controls = {"prefill": Tally(), "decode": Tally()}, DriftProbes(loaded)
        self._timed_runner = _timed_runner(loaded) if workload.profile else None
        self._profiled = self._timed_runner and Engine(self._loaded, self._timed_runner)

    def warm_up(self) -> None:
        self._loaded.loader.load()
        if compiler := self._loaded.compiler:
            compiler.seconds = compiler.graphs_compiled = 0  # Those of earlier cells.
        started = time.perf_counter()
        for _ in range(self._workload.warmup_iterations):
            self._generate(self._engine)
        self._warmup_seconds = time.perf_counter() - started
        if self._profiled and self._workload.warmup_iterations:
            self._generate(self._profiled)

    def iterate(self) -> None:
        """A profiled generation follows each timed one, so that both meet the same noise."""
        if not self._timings:
            self._controls.sample()
        with self._clock.generation() if self._loaded.card else nullcontext():
            self._completions = self._generate(self._engine)
        self._timings.append(Timing.of(sum(map(len, self._prompts)), self._completions))
        self._controls.sample()
        if self._profiled and self._timed_runner:
            self._timed_runner.timeline.take_events()
            started = time.perf_counter()
            timing = Timing.of(0, self._generate(self._profiled))
            self.events = self._timed_runner.timeline.take_events()
            edge = sum(event.start < started + timing.prefill for event in self.events)
            self._tallies["prefill"].add(self.events[:edge], timing.prefill, 1)
            self._tallies["decode"].add(self.events[edge:], timing.decode, len(timing.marks) - 1)

    def result(self) -> dict[str, Any]:
        metrics, stats, resident = speed_metrics(self._timings), self._engine.stats, psutil.Process().memory_info().rss
        if compiler := self._loaded.compiler:
            metrics |= {"compile_time_ms": 1000 * compiler.seconds, "graphs_compiled": compiler.graphs_compiled}
        check, self._profiled = self._check(), None
        self._engine._pool.release()  # The runs that follow need its memory.
        self._engine._runner.drop_buffers()
        phases = self._phases()
        metrics |= phases.work() | self._memory(kept_cache=stats.cache_bytes)
        if self._options.draft_tokens:  # It takes fewer steps than tokens, so plain decoding's limit is not its limit.
            metrics |= {"decode_bytes": 0, "decode_flops": 0}
        metrics |= {
            "load_time_ms": 1000 * self._loaded.loader.seconds,
            "warmup_time_ms": 1000 * self._warmup_seconds,
            "graphs_recorded": stats.graphs_recorded,
            "process_bytes": resident,
        }
        for name, times in self._clock.samples.items():
            metrics[f"{name.removesuffix('s')}_ms"] = sum(times) / len(times)
        result = {
            "settings": describe(self._loaded, self._shape, self._workload),
            "inactive": self._completions[0].inactive,
            "metrics": metrics,
            "samples": samples(self._timings) | self._clock.samples,
            "controls": self._controls.rates,
            "check": asdict(check),
        }
        if runner := self._timed_runner:
            costs = {name: runner.timeline.costs(work, self._loaded.layout) for name, work in phases.typical.items()}
            result["profile"] = {name: tally.rows(costs.get(name, {})) for name, tally in self._tallies.items()}
        return result

    def texts(self) -> tuple[list[str], list[str]]:
        """The prompts, and each with its completion."""
        inputs, copies = [self._engine._text.decode(ids) for ids in self._prompts], self._options.num_return_sequences
        return inputs, [inputs[index // copies] + done.text for index, done in enumerate(self._completions)]

    def _generate(self, engine: Engine, **changes: Any) -> list[Completion]:
        return engine.generate(self._prompts, **self._call | changes)

    def _phases(self) -> Phases:
        options, lengths, loaded = self._options, [len(prompt) for prompt in self._prompts], self._loaded
        new_tokens = self._timings[-1].new_tokens
        if options.num_beams > 1:  # A prompt is prefilled once, and decoded in a row for each beam.
            rows = [*zip(lengths, new_tokens[:: options.num_return_sequences], strict=True)] * options.num_beams
        else:
            lengths = [length for length in lengths for _ in range(options.num_return_sequences)]
            rows = [*zip(lengths, new_tokens, strict=True)]
        prefill_hits, decode_hits = {}, {}
        if routing.routers_of(loaded.model):
            steps = self._shape.output_length
            with routing.recording(loaded.model, loaded.name) as self.routing:
                self._generate(
                    Engine(loaded.watchable()),
                    max_new_tokens=steps if self._workload.records_routing else min(steps, ROUTED_STEPS),
                )
            prefill_hits, decode_hits = routing.experts_hit(loaded.model, self.routing, sum(lengths))
        return Phases(loaded, Work([range(length) for length in lengths], prefill_hits), rows, decode_hits)

    def _check(self) -> Check:
        steps = checkable_steps(self._rows, self._loaded.model.vocab_size, self._shape.output_length)
        completions = self._generate(self._engine, max_new_tokens=steps, output_logits=True)
        check = check_generation(self._loaded, self._prompts, completions)
        repeatable = self._options.num_beams == 1 and not self._options.draft_tokens
        pairs = zip(completions, self._completions, strict=True)
        if check.passed and repeatable and any(ours.token_ids != timed.token_ids[:steps] for ours, timed in pairs):
            return replace(check, passed=False, reason="the timed run gave other tokens than the checked one")
        return check

    def _memory(self, kept_cache: int) -> dict[str, Any]:
        """Scratch is counted in a short run of a new engine: counting would slow a timed one."""
        weights, engine = self._loaded.loader.nbytes, Engine(replace(self._loaded, compiler=None))
        allocations = CardAllocations() if self._loaded.card else Allocations()
        with allocations:
            self._generate(engine, max_new_tokens=min(2, self._shape.output_length), **WHOLE_CACHE)
        scratch, graphs = (max(0, count - engine._pool.device_bytes) for count in (allocations.peak, allocations.held))
        return {
            "weight_bytes": weights,
            "cache_bytes": self.cache_bytes,
            "scratch_bytes": scratch,
            "memory_used_gb": (weights + (kept_cache and min(kept_cache, self.cache_bytes) + graphs)) / 1e9,
            "peak_memory_gb": (weights + self.cache_bytes + scratch) / 1e9,
        }


def _timed_runner(loaded: LoadedModel) -> TimedRunner | TimedCardRunner:
    return TimedCardRunner(loaded.model, loaded.card) if loaded.card else TimedRunner(loaded.model, loaded.kernels)


def describe(loaded: LoadedModel, shape: Shape, workload: Workload) -> dict[str, Any]:
    """A cell's settings, as they took effect."""
    counts = {"warmup_iterations": workload.warmup_iterations, "num_iterations": workload.num_iterations}
    prompts = {"prompts": "given" if workload.prompts else "random", "seed": workload.seed}
    options = workload.generation_options(shape) | ({"bad_words": workload.bad_words} if workload.bad_words else {})
    del options["max_new_tokens"]
    return loaded.describe() | asdict(shape) | counts | prompts | options
