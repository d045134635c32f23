"""The lines of prose above and below the tables of a serving result."""

import math
from collections.abc import Iterator
from typing import Any

from lamina.bench.formatting import cell_label, number, swept_settings
from lamina.bench.results import CellResult, Results
from lamina.bench.serving.rates import Curve, bracket, curves_of, rate_of

TARGET_SETTINGS = ("target_ttft_ms", "target_tpot_ms", "target_attainment")
# A late send is worth a remark from this size on, and from this share of the median TTFT.
MIN_NOTED_LAG_MS = 10
MIN_NOTED_LAG_SHARE = 0.1
MIN_STEADY_SHARE = 0.7  # With a throughput below this share of the rate, a run is too short or its queue grows.
MAX_USUAL_TOKENS_PER_CHUNK = 1.1
MAX_USUAL_TOKENS_PER_WORD = 1.5


def targets_line(settings: dict[str, Any]) -> str:
    ttft, tpot, attainment = (settings[name] for name in TARGET_SETTINGS)
    return f"Targets: TTFT within {ttft:g} ms and TPOT within {tpot:g} ms, for {100 * attainment:g}% of the requests"


def serving_remarks(results: Results) -> Iterator[str]:
    """Each curve's highest rate, and then what went wrong or explains a figure."""
    for curve in curves_of(results.measured):
        start = f"{curve.label}: " if curve.label else ""
        yield from (start + line for line in _curve_remarks(curve))
    swept = swept_settings(results.cells)
    for cell in results.measured:
        start = f"{cell_label(cell, swept)}: " if swept else ""
        yield from (start + line for line in _cell_remarks(cell))
    if results.measured:
        yield from _token_remarks(results.measured)
        yield from _check_remarks(results.measured)


def _rate_text(rate: float) -> str:
    return "inf (all at once)" if math.isinf(rate) else f"{rate:g} requests/s"


def _curve_remarks(curve: Curve) -> Iterator[str]:
    verdicts = curve.verdicts
    met, missed = bracket(verdicts)
    if met is None:
        yield f"No rate meets the targets; the lowest that ran is {_rate_text(min(verdicts))}."
        return
    if math.isinf(met):
        yield "The targets are met even with all the requests at once, so no limit shows; raise --num-requests."
        return
    highest = f"The highest rate that meets the targets is {_rate_text(met)}"
    if missed is not None:
        yield f"{highest}; {_rate_text(missed)} misses them."
    elif all(verdicts.values()):
        yield f"{highest}. Every rate that ran meets them, so the limit may be higher."
    else:
        yield f"{highest}. No higher one ran."
    if any(rate < met and not meets for rate, meets in verdicts.items()):
        yield "A lower rate misses the targets, so that figure is noisy; raise --num-requests."
    metrics = next(cell.metrics for cell in curve.cells if rate_of(cell) == met)
    throughput = metrics["throughput_requests_per_sec"]
    if throughput < MIN_STEADY_SHARE * met:
        yield (
            f"At that rate only {number(throughput)} requests/s completed, so a longer run may miss the targets; "
            "raise --num-requests."
        )


def _cell_remarks(cell: CellResult) -> Iterator[str]:
    metrics = cell.metrics
    for cause, count in metrics["failures"].items():
        yield f"{count:,} failed with {cause}, such as: {cell.failure_messages[cause]}"
    lag = metrics["send_lag_p99_ms"]
    if lag > max(MIN_NOTED_LAG_MS, MIN_NOTED_LAG_SHARE * (metrics["time_to_first_token_p50_ms"] or 0)):
        yield f"The load generator sent requests {number(lag)} ms late (p99), and the latencies include that."


def _token_remarks(cells: list[CellResult]) -> Iterator[str]:
    def total(name: str) -> int:
        return sum(cell.metrics[name] for cell in cells)

    completed = total("completed_requests")
    if uncounted := total("answers_without_usage"):
        yield f"{uncounted:,} of {completed:,} answers had no usage, so each of their chunks counts as one token."
    if short := total("short_answers"):
        yield f"{short:,} of {completed:,} answers were shorter than asked, which lightens the load."
    if total("output_tokens") > MAX_USUAL_TOKENS_PER_CHUNK * total("output_chunks"):
        per_chunk = number(total("output_tokens") / total("output_chunks"))
        yield f"A chunk held {per_chunk} tokens on average. ITL is the time between chunks; TPOT is per token."
    counted = [row for cell in cells for row in cell.requests if row.get("input_tokens")]
    tokens = sum(row["input_tokens"] for row in counted)
    words = sum(row["input_length"] for row in counted)
    if tokens > MAX_USUAL_TOKENS_PER_WORD * words:
        yield f"By the server's count, the prompts were {number(tokens / words)} times as long as asked."


def _check_remarks(cells: list[CellResult]) -> Iterator[str]:
    if not any(cell.check for cell in cells):
        yield "The server's answers were not checked."
    elif not any(cell.failed_check for cell in cells):
        error = max(cell.check["error"] for cell in cells)
        yield f"The check passed: one short generation before the load was within {error:.1e} of the reference."
