"""The geometry of the page's charts. The template draws them as SVG."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lamina.bench.formatting import cell_label, short_name, swept_settings
from lamina.bench.profile_tree import Profile
from lamina.bench.results import CellResult, Results
from lamina.bench.roofline import Limits

# In pixels: a chart's size, and the margins around its plot.
WIDTH = 520
HEIGHT = 280
LEFT = 62
RIGHT = 16
TOP = 12
BOTTOM = 42
MAX_VALUE_TICKS = 11
LINEAR_INTERVALS = 5  # between the ticks of a linear axis, at most
# For each kind of result, the metrics to plot and their units.
CURVES = {
    "bench": {
        "decode_throughput_tokens_per_sec": "decode tokens/s",
        "prefill_throughput_tokens_per_sec": "prefill tokens/s",
    },
    "layers": {"mean_us": "µs"},
    "plan": {"total_bytes": "bytes", "decode_limit_tokens_per_sec": "decode tokens/s at the limit"},
    "eval": {},
}

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]
    style: Literal["line", "dots", "roof", "bars", "target"] = "line"


class Axis:
    def __init__(
        self, title: str, values: Sequence[float], log: bool, pixels: tuple[int, int], ticks_at_values: bool = False
    ) -> None:
        self.title = title
        self._log = log
        self._pixels = pixels
        if ticks_at_values:
            self.ticks = _value_ticks(values)
        elif log:
            self.ticks = _log_ticks(min(values), max(values))
        else:
            self.ticks = _linear_ticks(max(values))
        low = self._scaled(min(*values, self.ticks[0]))
        high = self._scaled(max(*values, self.ticks[-1]))
        margin = 0.0
        if low == high:
            margin = 0.5
        elif ticks_at_values:
            margin = (high - low) * 0.04
        self._low = low - margin
        self._high = high + margin

    def pixel(self, value: float) -> float:
        start, end = self._pixels
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return round(start + share * (end - start), 1)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self._log else value


def _value_ticks(values: Sequence[float]) -> list[float]:
    distinct = sorted(set(values))
    return distinct[:: math.ceil(len(distinct) / MAX_VALUE_TICKS)]


def _log_ticks(low: float, high: float) -> list[float]:
    first = math.floor(math.log10(low))
    last = math.ceil(math.log10(high) + 1e-9)
    return [10.0**power for power in range(first, last + 1)]


def _linear_ticks(high: float) -> list[float]:
    """From zero, in steps of 1, 2 or 5 times a power of ten."""
    power_of_ten = 10 ** math.floor(math.log10((high or 1) / LINEAR_INTERVALS))
    steps = [multiple * power_of_ten for multiple in (1, 2, 5, 10)]
    step = next(step for step in steps if step * LINEAR_INTERVALS >= high)
    return [step * index for index in range(max(1, math.ceil(high / step)) + 1)]


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: list[Series]

    @classmethod
    def of(
        cls,
        title: str,
        axis_titles: tuple[str, str],
        series: list[Series],
        log_x: bool = False,
        log_y: bool = False,
        x_ticks_at_values: bool = True,
    ) -> "Chart":
        x_title, y_title = axis_titles
        xs, ys = zip(*(point for line in series for point in line.points), strict=True)
        x_axis = Axis(x_title, xs, log_x and min(xs) > 0, (LEFT, WIDTH - RIGHT), x_ticks_at_values)
        y_axis = Axis(y_title, ys, log_y, (HEIGHT - BOTTOM, TOP))
        return cls(title, x_axis, y_axis, series)


def short_number(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M")):
        if value >= size:
            return f"{value / size:.4g}{suffix}"
    if value >= 1e4:  # Up to four digits fit as they are.
        return f"{value / 1000:.4g}k"
    return f"{value:.4g}"


def curves(results: Results) -> Iterator[Chart]:
    """Each metric against each swept number, with a line for each combination of the other swept settings."""
    swept = swept_settings(results.cells)
    for setting in swept:
        if not all(type(cell.settings.get(setting)) in (int, float) for cell in results.measured):
            continue
        others = [name for name in swept if name != setting]
        for metric, unit in CURVES[results.kind].items():
            lines: dict[str, list[Point]] = defaultdict(list)
            for cell in results.measured:
                if cell.metrics.get(metric):
                    lines[cell_label(cell, others)].append((cell.settings[setting], cell.metrics[metric]))
            if lines:
                series = [Series(name, sorted(points)) for name, points in lines.items()]
                axis_titles = (setting.replace("_", " "), unit)
                yield Chart.of(f"{unit} by {short_name(setting)}", axis_titles, series, log_x=True)


class RooflinePoint(NamedTuple):
    phase: str
    intensity: float  # FLOP per byte
    gflops_per_s: float
    peak_flops: float  # of the phase's compute type


def roofline(results: Results) -> Iterator[Chart]:
    """A point for each phase of each cell, under a roof for each compute type."""
    points = [point for cell in results.measured for point in _roofline_points(results, cell)]
    if not points:
        return
    by_phase: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        by_phase[point.phase].append((point.intensity, point.gflops_per_s))
    series = [Series(phase, coordinates, "dots") for phase, coordinates in by_phase.items()]
    intensities = [point.intensity for point in points]
    for peak_flops in sorted({point.peak_flops for point in points}):
        series.append(_roof(results.machine["bandwidth_bytes_per_s"], peak_flops, intensities))
    yield Chart.of("roofline", ("FLOP per byte", "GFLOP/s"), series, log_x=True, log_y=True, x_ticks_at_values=False)


def _roof(bandwidth: float, peak_flops: float, intensities: list[float]) -> Series:
    ridge = peak_flops / bandwidth
    left = 10 ** math.floor(math.log10(min(*intensities, ridge / 2)))
    # Just short of a power of ten, or the axis would grow by another decade.
    right = 10 ** math.ceil(math.log10(max(*intensities, ridge * 2))) * 0.999
    corners = [(x, min(peak_flops, x * bandwidth) / 1e9) for x in (left, ridge, right)]
    return Series(f"limit at {peak_flops / 1e9:.0f} GFLOP/s", corners, "roof")


def _roofline_points(results: Results, cell: CellResult) -> Iterator[RooflinePoint]:
    metrics = cell.metrics
    if results.kind == "layers":
        phase = "prefill" if cell.settings.get("run_type") == "CTX" else "decode"
        work = [(phase, metrics["bytes"], metrics["flops"], metrics["mean_us"] / 1e6)]
    else:
        work = []
        for phase in ("prefill", "decode"):
            # A plan has no measured time, so its points lie on the roof.
            milliseconds = metrics.get(f"{phase}_time_ms", metrics.get(f"{phase}_limit_ms")) or 0
            work.append((phase, metrics.get(f"{phase}_bytes"), metrics.get(f"{phase}_flops"), milliseconds / 1e3))
    for phase, nbytes, flops, seconds in work:
        if nbytes and flops and seconds:
            limits = Limits.for_phase(results.machine, metrics, phase)
            yield RooflinePoint(phase, flops / nbytes, flops / seconds / 1e9, limits.peak_flops)


def time_per_layer(profile: Profile) -> Iterator[Chart]:
    times: dict[int, float] = defaultdict(float)
    for row in profile.rows:
        if row["layer"] is not None:
            times[row["layer"]] += row["time_us"]
    if times:
        yield Chart.of(f"time per layer: {profile.title}", ("layer", "µs"), [Series("", sorted(times.items()), "bars")])
