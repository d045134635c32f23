"""One cell of `lamina bench`: a model at one shape, timed through the call that users make."""

import time
from dataclasses import asdict, replace
from typing import Any

import psutil

from lamina.bench.check import Check, check_generation, checkable_steps
from lamina.bench.limits import Limits
from lamina.bench.memory import Allocations
from lamina.bench.metrics import Timing, samples, speed_metrics
from lamina.bench.workload import Phases, Shape, Workload
from lamina.engine import Engine
from lamina.errors import UsageError
from lamina.generate.request import plan_cache, plan_sequences
from lamina.generate.sequence import Completion
from lamina.loading import Loaded

MAX_CELL_TOKENS = 2**26


class Cell:
    """Call `warm_up`, then `iterate` for each timed generation, then `result`."""

    def __init__(self, loaded: Loaded, shape: Shape, workload: Workload) -> None:
        """Refuses what cannot run, and reads no weights."""
        self._shape, self._workload = shape, workload
        self._call = workload.generation_options(shape)
        probe = Engine(loaded)
        if workload.bad_words:
            encode = probe._text.require_tokenizer("--bad_words").encode
            words = [encode(word, add_special_tokens=False) for word in workload.bad_words]
            self._call["bad_words_ids"] = [*self._call.get("bad_words_ids", ()), *words]
        self._options = options = probe._options(None, self._call)[0]
        self._rows = shape.batch_size * max(options.num_beams, options.num_return_sequences)
        if self._rows > (loaded.settings.max_batch_size or self._rows):
            raise UsageError(f"this cell has {self._rows} rows, more than max_batch_size; raise or drop that")
        if self._rows * ((shape.input_length or 0) + shape.output_length) > MAX_CELL_TOKENS:
            raise UsageError(f"a cell may hold {MAX_CELL_TOKENS:,} tokens; lower the batch size or the lengths")
        rows = {"max_batch_size": loaded.settings.max_batch_size or self._rows}  # So that no prompt queues.
        self._loaded = replace(loaded, settings=loaded.settings.model_copy(update=rows))
        self._engine = Engine(self._loaded)
        self._prompts = workload.token_ids(shape, probe._text)
        pool = self._engine._pool
        sequences = plan_sequences(self._prompts, options, loaded.model, pool)
        _, extent = plan_cache(sequences, options, loaded.model, pool, loaded.loader.pending_bytes)
        self.cache_bytes = loaded.layout.nbytes(extent)
        self._completions: list[Completion] = []
        self._timings: list[Timing] = []
        self._warmup_seconds = 0.0

    def warm_up(self) -> None:
        self._loaded.loader.load()
        started = time.perf_counter()
        for _ in range(self._workload.warmup_iterations):
            self._generate()
        self._warmup_seconds = time.perf_counter() - started

    def iterate(self) -> None:
        self._completions = self._generate()
        self._timings.append(Timing.of(sum(map(len, self._prompts)), self._completions))

    def result(self, limits: Limits) -> dict[str, Any]:
        metrics = speed_metrics(self._timings)
        metrics |= self._shares(metrics, limits) | {
            "load_time_ms": 1000 * self._loaded.loader.seconds,
            "warmup_time_ms": 1000 * self._warmup_seconds,
            "graphs_recorded": self._engine.stats.graphs_recorded,
            "process_bytes": psutil.Process().memory_info().rss,
        }
        check = self._check()
        return {
            "settings": describe(self._loaded, self._shape, self._workload),
            "inactive": self._completions[0].inactive,
            "metrics": metrics | self._memory(),
            "samples": samples(self._timings),
            "check": asdict(check),
        }

    def texts(self) -> tuple[list[str], list[str]]:
        """The prompts, and each with its completion."""
        inputs, copies = [self._engine._text.decode(ids) for ids in self._prompts], self._options.num_return_sequences
        return inputs, [inputs[index // copies] + done.text for index, done in enumerate(self._completions)]

    def _generate(self, **changes: Any) -> list[Completion]:
        return self._engine.generate(self._prompts, **self._call | changes)

    def _shares(self, speed: dict[str, Any], limits: Limits) -> dict[str, Any]:
        options, new_tokens = self._options, self._timings[-1].new_tokens
        lengths = [len(prompt) for prompt in self._prompts for _ in range(options.num_return_sequences)]
        if options.num_beams > 1:  # A prompt is prefilled once, and decoded in a row for each beam.
            lengths, new_tokens = [len(prompt) for prompt in self._prompts], new_tokens[:: options.num_return_sequences]
        phases = Phases.of(self._loaded, lengths, new_tokens)
        if options.num_beams > 1:
            beams = Phases.of(self._loaded, lengths * options.num_beams, new_tokens * options.num_beams)
            phases = replace(phases, decode=beams.decode)
        least = phases.at_the_limit(limits)
        # Speculation takes fewer steps than tokens, so the limit of plain decoding is not its limit.
        decodes = phases.decode and not options.draft_tokens
        return least | {
            "prefill_limit_share": least["prefill_limit_ms"] / speed["prefill_time_ms"],
            "decode_limit_share": least["decode_limit_ms"] / speed["decode_time_ms"] if decodes else None,
        }

    def _check(self) -> Check:
        steps = checkable_steps(self._rows, self._loaded.model.vocab_size, self._shape.output_length)
        completions = self._generate(max_new_tokens=steps, output_logits=True)
        check = check_generation(self._loaded, self._prompts, completions)
        repeatable = self._options.num_beams == 1 and not self._options.draft_tokens
        pairs = zip(completions, self._completions, strict=True)
        if check.passed and repeatable and any(ours.token_ids != timed.token_ids[:steps] for ours, timed in pairs):
            return replace(check, passed=False, reason="the timed run gave other tokens than the checked one")
        return check

    def _memory(self) -> dict[str, Any]:
        """Scratch is counted in a short run of a new engine: counting would slow a timed one."""
        weights, kept_cache = self._loaded.loader.nbytes, self._engine.stats.cache_bytes
        self._engine = engine = Engine(self._loaded)
        with Allocations() as allocations:
            self._generate(max_new_tokens=min(2, self._shape.output_length), **_WHOLE_CACHE)
        scratch, graphs = (count - engine.stats.cache_bytes for count in (allocations.peak, allocations.held))
        return {
            "weight_bytes": weights,
            "cache_bytes": self.cache_bytes,
            "scratch_bytes": scratch,
            "memory_used_gb": (weights + (kept_cache and kept_cache + graphs)) / 1e9,
            "peak_memory_gb": (weights + self.cache_bytes + scratch) / 1e9,
        }


_WHOLE_CACHE = {"static_shapes": True, "reuse_cache": True, "bucket_size": -1}


def describe(loaded: Loaded, shape: Shape, workload: Workload) -> dict[str, Any]:
    """A cell's settings, as they took effect."""
    counts = {"warmup_iterations": workload.warmup_iterations, "num_iterations": workload.num_iterations}
    prompts = {"prompts": "given" if workload.prompts else "random", "seed": workload.seed}
    options = workload.generation_options(shape)
    del options["max_new_tokens"]
    words = {"bad_words": workload.bad_words} if workload.bad_words else {}
    return loaded.describe() | asdict(shape) | counts | prompts | options | words
