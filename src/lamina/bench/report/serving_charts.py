"""Latency and goodput against the request rate."""

import math
from collections.abc import Iterator

from lamina.bench.metrics import PERCENTILES
from lamina.bench.report.charts import Chart, Series
from lamina.bench.results import Results
from lamina.bench.serving.rates import Curve, curves_of, rate_of


def rate_charts(results: Results) -> Iterator[Chart]:
    for curve in curves_of(results.measured):
        targets = curve.cells[0].settings
        for title, latency, target in (
            ("TTFT", "time_to_first_token", targets["target_ttft_ms"]),
            ("TPOT", "time_per_output_token", targets["target_tpot_ms"]),
            ("ITL", "time_between_output_tokens", None),
        ):
            lines = {f"p{percentile}": f"{latency}_p{percentile}_ms" for percentile in PERCENTILES}
            yield from _chart(curve, title, "ms", lines, target)
        lines = {"goodput": "goodput_requests_per_sec", "throughput": "throughput_requests_per_sec"}
        yield from _chart(curve, "goodput", "requests/s", lines, None)
        yield from _chart(curve, "attainment", "share", {"attainment": "attainment"}, targets["target_attainment"])


def _chart(curve: Curve, title: str, unit: str, lines: dict[str, str], target: float | None) -> Iterator[Chart]:
    """`lines` has the metric of each line. An infinite rate has no place on the axis."""
    cells = [cell for cell in curve.cells if math.isfinite(rate_of(cell))]
    series = []
    for name, metric in lines.items():
        points = [(rate_of(cell), cell.metrics[metric]) for cell in cells if cell.metrics[metric] is not None]
        if points:
            series.append(Series(name, points))
    if not series:
        return
    if target is not None:
        series.append(Series(f"target {target:g}", [(rate_of(cells[0]), target)], "target"))
    # Past saturation, latencies grow by orders of magnitude.
    log_y = unit == "ms" and all(y > 0 for line in series for _, y in line.points)
    caption = f"{title} by request rate: {curve.label}" if curve.label else f"{title} by request rate"
    yield Chart.of(caption, ("requests/s offered", unit), series, log_y=log_y, x_ticks_at_values=False)
