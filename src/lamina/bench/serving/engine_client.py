"""Sends requests to an engine in this process, through the calls that a server makes."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from lamina.api import Engine
from lamina.backends import machine_backend
from lamina.bench.describe import describe_model
from lamina.bench.generation_benchmark import GenerationBenchmark
from lamina.bench.serving.client import Answer, Client, RequestError
from lamina.bench.serving.traffic import Traffic
from lamina.bench.sweep import CELL_ERRORS
from lamina.bench.workload import Shape, Workload
from lamina.config import Settings
from lamina.errors import RankError, UsageError, first_line
from lamina.loader.open import open_model

CHECKED_INPUT_LENGTH = 32
CHECKED_OUTPUT_LENGTH = 8
CAPACITY_SETTINGS = {"max_batch_size", "max_cache_tokens", "max_snapshots"}  # They decide which requests queue.


class EngineClient(Client):
    def __init__(self, model: str, settings: Settings, options: Mapping[str, Any], traffic: Traffic) -> None:
        """Reads no weights. `traffic` gives the seed, and bounds the lengths of the check."""
        self._loaded = open_model(model, settings)
        checked_options = {name: value for name, value in options.items() if name != "reuse_prefix"}
        self._workload = Workload(warmup_iterations=0, seed=traffic.seed, options=checked_options)
        input_length = min(CHECKED_INPUT_LENGTH, traffic.input_length)
        self._shape = Shape(1, input_length, min(CHECKED_OUTPUT_LENGTH, traffic.output_length))
        self._options = self._workload.generation_options(self._shape)
        self._options["reuse_prefix"] = options.get("reuse_prefix", True)
        del self._options["max_new_tokens"]
        capacity = settings.model_dump(include=CAPACITY_SETTINGS)
        super().__init__(
            settings=describe_model(self._loaded) | capacity | self._options,
            machine=machine_backend(self._loaded.backend).describe_machine(),
            vocab_size=self._loaded.model.vocab_size,
            prompt_generator=np.random.default_rng(traffic.seed).spawn(1)[0],  # apart from the arrivals' stream
        )
        self.is_follower = self._loaded.model.group.rank != 0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._check_the_model()
        self._engine = Engine(self._loaded)
        if self.is_follower:
            self._engine.follow()
            yield
        else:
            with self._engine.lead():
                yield

    async def send(self, prompt: list[int], output_length: int) -> Answer:
        answer = Answer(input_tokens=len(prompt))
        try:
            # On a thread, because planning may wait for a step, and the next arrival must not.
            job = await asyncio.to_thread(self._engine.prepare, [prompt], max_new_tokens=output_length, **self._options)
            with job:
                async for deltas in job:
                    answer.end_time = time.perf_counter()
                    answer.chunk_times += [answer.end_time] * len(deltas)
                    if completion := deltas[-1].completion:
                        answer.output_tokens = len(completion.token_ids)
                        answer.cached_tokens = completion.cached_tokens
                        self.inactive = completion.inactive
        except RankError:
            raise
        except CELL_ERRORS as error:
            is_refusal = isinstance(error, UsageError)
            raise RequestError("refused" if is_refusal else "engine error", first_line(error), "", is_refusal) from None
        return answer

    def _check_the_model(self) -> None:
        """`bench`'s check, of one short generation. This reads the weights."""
        benchmark = GenerationBenchmark(self._loaded, self._shape, self._workload)
        benchmark.warm_up()
        benchmark.iterate()
        self.check = asdict(benchmark.check())
