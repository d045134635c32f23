"""One rate's outcomes as a cell: latencies, failures and goodput."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from lamina.bench.metrics import percentiles
from lamina.bench.serving.client import Answer, RequestError
from lamina.bench.serving.load_generator import Outcome

Row = dict[str, Any]  # one request, as the result file has it
# Each latency's name in the metrics, and that of its samples.
LATENCIES = {
    "time_to_first_token": "ttft_times",
    "time_between_output_tokens": "step_times",
    "time_per_output_token": "tpot_times",
    "total_time": "total_times",
    "send_lag": "send_lag_times",
}


@dataclass(frozen=True)
class Targets:
    target_ttft_ms: float = 1000.0
    target_tpot_ms: float = 100.0
    target_attainment: float = 0.9  # the share of all requests that must meet both

    def are_met_by(self, row: Row) -> bool:
        if row["failure"]:
            return False
        return row["ttft_ms"] <= self.target_ttft_ms and (row["tpot_ms"] or 0) <= self.target_tpot_ms


def measure(outcomes: Sequence[Outcome], targets: Targets) -> dict[str, Any]:
    """Fields of a `CellResult`. Latencies and token counts are those of the requests that completed."""
    rows = [_row(outcome) for outcome in outcomes]
    completed = [row for row in rows if not row["failure"]]
    answers = [outcome.result for outcome in outcomes if isinstance(outcome.result, Answer)]
    errors = [outcome.result for outcome in outcomes if isinstance(outcome.result, RequestError)]
    samples = {
        "ttft_times": [row["ttft_ms"] for row in completed],
        "step_times": [_ms(end - start) for answer in answers for start, end in pairwise(answer.chunk_times)],
        "tpot_times": [row["tpot_ms"] for row in completed if row["tpot_ms"] is not None],
        "total_times": [row["total_ms"] for row in completed],
        "send_lag_times": [row["send_lag_ms"] for row in rows],
    }
    seconds = max(outcome.end_time for outcome in outcomes) - outcomes[0].due_time
    num_good = sum(map(targets.are_met_by, rows))
    output_tokens = sum(row["output_tokens"] for row in completed)
    metrics = {
        "completed_requests": len(completed),
        "failed_requests": len(errors),
        "failures": dict(Counter(error.cause for error in errors)),
        "duration_ms": _ms(seconds),
        "throughput_requests_per_sec": len(completed) / seconds,
        "throughput_tokens_per_sec": output_tokens / seconds,
        "goodput_requests_per_sec": num_good / seconds,
        "attainment": num_good / len(rows),
        "meets_targets": num_good / len(rows) >= targets.target_attainment,
        "max_concurrency": _max_concurrency(outcomes),
        "input_tokens": _total(completed, "input_tokens"),
        "cached_tokens": _total(completed, "cached_tokens"),
        "output_tokens": output_tokens,
        "output_chunks": sum(len(answer.chunk_times) for answer in answers),
        "short_answers": sum(row["output_tokens"] < row["output_length"] for row in completed),
        "answers_without_usage": sum(not answer.output_tokens for answer in answers),
    }
    for name, key in LATENCIES.items():
        times = samples[key]
        metrics[f"{name}_ms"] = sum(times) / len(times) if times else None
        metrics |= percentiles(name, times)
    first_messages = {error.cause: str(error) for error in reversed(errors)}
    return {"metrics": metrics, "samples": samples, "requests": rows, "failure_messages": first_messages}


def _row(outcome: Outcome) -> Row:
    request = outcome.request
    result = outcome.result
    row: Row = {
        "arrival_ms": _ms(request.arrival),
        "input_length": request.input_length,
        "output_length": request.output_length,
        "prefix": request.prefix,
        "send_lag_ms": _ms(max(0, outcome.send_time - outcome.due_time)),
        "total_ms": _ms(outcome.end_time - outcome.due_time),
    }
    if isinstance(result, RequestError):
        return row | {"failure": result.cause}
    first_time = result.chunk_times[0]
    tokens = result.output_tokens or len(result.chunk_times)
    return row | {
        "failure": None,
        "ttft_ms": _ms(first_time - outcome.due_time),
        "tpot_ms": _ms((result.end_time - first_time) / (tokens - 1)) if tokens > 1 else None,
        "input_tokens": result.input_tokens,
        "cached_tokens": result.cached_tokens,
        "output_tokens": tokens,
    }


def _total(rows: Sequence[Row], name: str) -> int | None:
    counts = [row[name] for row in rows if row[name] is not None]
    return sum(counts) if counts else None


def _max_concurrency(outcomes: Sequence[Outcome]) -> int:
    changes = [(outcome.send_time, 1) for outcome in outcomes] + [(outcome.end_time, -1) for outcome in outcomes]
    return max(accumulate(change for _, change in sorted(changes)))


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 4)
