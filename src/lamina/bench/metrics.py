"""Latency and throughput under Thunder's names. A rate is total tokens over total time, never a mean of rates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from lamina.engine.completion import Completion

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Timing:
    """One timed call of `generate`."""

    prompt_tokens: int
    new_tokens: tuple[int, ...]  # of each completion
    step_ends: tuple[float, ...]  # Seconds into the call at which every sequence had its first token, its second...

    @classmethod
    def of(cls, prompt_tokens: int, completions: Sequence[Completion]) -> "Timing":
        token_times = [completion.token_times for completion in completions]
        new_tokens = tuple(map(len, token_times))
        # A sequence that has finished counts with the time of its last token.
        step_ends = [max(times[min(step, len(times) - 1)] for times in token_times) for step in range(max(new_tokens))]
        return cls(prompt_tokens, new_tokens, tuple(step_ends))

    @property
    def prefill(self) -> float:
        return self.step_ends[0]

    @property
    def decode(self) -> float:
        return self.step_ends[-1] - self.step_ends[0]


def samples(timings: Sequence[Timing]) -> dict[str, list[float]]:
    """Raw times in milliseconds. The first four lists are Thunder's."""
    return {
        "iteration_times": [1000 * timing.step_ends[-1] for timing in timings],
        "ttft_times": [1000 * timing.prefill for timing in timings],
        "prefill_times": [1000 * timing.prefill for timing in timings],
        "decode_times": [1000 * timing.decode for timing in timings],
        "step_times": [
            round(1000 * (end - start), 5) for timing in timings for start, end in pairwise(timing.step_ends)
        ],
    }


def speed_metrics(timings: Sequence[Timing]) -> dict[str, Any]:
    count = len(timings)
    prefill = sum(timing.prefill for timing in timings)
    decode = sum(timing.decode for timing in timings)
    new_tokens = sum(sum(timing.new_tokens) for timing in timings)
    decoded = new_tokens - sum(len(timing.new_tokens) for timing in timings)  # Prefill gives each sequence's first.
    steps = sum(len(timing.step_ends) - 1 for timing in timings)
    metrics = {
        "time_to_first_token_ms": 1000 * prefill / count,
        "prefill_time_ms": 1000 * prefill / count,
        "decode_time_ms": 1000 * decode / count,
        "total_time_ms": 1000 * (prefill + decode) / count,
        "time_between_output_tokens_ms": 1000 * decode / steps if steps else 0.0,
        "throughput_tokens_per_sec": new_tokens / (prefill + decode),
        "prefill_throughput_tokens_per_sec": sum(timing.prompt_tokens for timing in timings) / prefill,
        "decode_throughput_tokens_per_sec": decoded / decode if steps else None,
        "latency_ms_per_token": 1000 * (prefill + decode) / new_tokens,
    }
    raw = samples(timings)
    for name, times in (
        ("time_to_first_token", raw["ttft_times"]),
        ("time_between_output_tokens", raw["step_times"]),
        ("total_time", raw["iteration_times"]),
    ):
        metrics |= percentiles(name, times)
    return metrics


def percentiles(name: str, times: Sequence[float]) -> dict[str, float | None]:
    """The metrics of one latency, from its samples in milliseconds."""
    return {f"{name}_p{rank}_ms": float(np.percentile(times, rank)) if times else None for rank in PERCENTILES}
