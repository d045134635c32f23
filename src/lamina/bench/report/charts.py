"""The geometry of the page's charts. The template draws them as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lamina.bench.results import Results
from lamina.bench.tables import SHORT_NAMES, Cell, label, swept
from lamina.bench.tree import Profile, peak_of

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 280, 62, 16, 12, 42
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
    style: str = "line"  # or "dots", "roof" or "bars"


class Axis:
    def __init__(
        self, title: str, values: Sequence[float], log: bool, pixels: tuple[int, int], marks: bool = False
    ) -> None:
        """With `marks`, the values themselves are the ticks."""
        self.title, self._log, self._pixels = title, log, pixels
        low, high = min(values), max(values)
        if log and not marks:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high) + 1e-9) + 1)
            self.ticks = [10.0**power for power in powers]
        elif marks:
            distinct = sorted(set(values))
            self.ticks = distinct[:: -(-len(distinct) // 11)]
        else:
            step = next(
                s for m in (1, 2, 5, 10) if (s := m * 10 ** math.floor(math.log10((high or 1) / 5))) * 5 >= high
            )
            self.ticks = [step * index for index in range(max(1, math.ceil(high / step)) + 1)]
        ends = [self._scaled(value) for value in (min(low, self.ticks[0]), max(high, self.ticks[-1]))]
        margin = (ends[1] - ends[0]) * 0.04 * marks or 0.5 * (ends[0] == ends[1])
        self._ends = ends[0] - margin, ends[1] + margin

    def at(self, value: float) -> float:
        share = (self._scaled(value) - self._ends[0]) / (self._ends[1] - self._ends[0])
        return round(self._pixels[0] + share * (self._pixels[1] - self._pixels[0]), 1)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self._log else value


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: list[Series]

    @classmethod
    def of(cls, title: str, names: tuple[str, str], series: list[Series], log: str = "", marks: bool = True) -> "Chart":
        xs, ys = zip(*(point for own in series for point in own.points), strict=True)
        x = Axis(names[0], xs, "x" in log and min(xs) > 0, (LEFT, WIDTH - RIGHT), marks)
        return cls(title, x, Axis(names[1], ys, "y" in log, (HEIGHT - BOTTOM, TOP)), series)


def short(value: float) -> str:
    size, suffix = next(
        (pair for pair in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e4, "")) if value >= pair[0]), (1, "")
    )
    return f"{value / size:.4g}{suffix}" if suffix else f"{value / 1000:.4g}k" if size > 1 else f"{value:.4g}"


def curves(results: Results) -> Iterator[Chart]:
    """Each metric against each swept number, with a line for each combination of the other swept settings."""
    cells, names = results.measured, swept(results.cells)
    axes = [name for name in names if all(type(cell["settings"].get(name)) in (int, float) for cell in cells)]
    for axis in axes:
        for metric, unit in CURVES[results.kind].items():
            lines: dict[str, list[Point]] = {}
            for cell in (cell for cell in cells if cell["metrics"].get(metric)):
                others = label(cell, [name for name in names if name != axis])
                lines.setdefault(others, []).append((cell["settings"][axis], cell["metrics"][metric]))
            if lines:
                series, title = (
                    [Series(name, sorted(points)) for name, points in lines.items()],
                    SHORT_NAMES.get(axis, axis),
                )
                yield Chart.of(f"{unit} by {title}", (axis.replace("_", " "), unit), series, log="x")


def roofline(results: Results) -> Iterator[Chart]:
    dots = [dot for cell in results.measured for dot in _work_done(results, cell)]
    if not dots:
        return
    bandwidth, intensities = results.machine["bandwidth_bytes_per_s"], [point[0] for _, point, _ in dots]
    roofs = []
    for peak in sorted({peak for _, _, peak in dots}):
        ridge = peak / bandwidth
        xs = [
            10 ** math.floor(math.log10(min(*intensities, ridge / 2))),
            ridge,
            10 ** math.ceil(math.log10(max(*intensities, ridge * 2))) * 0.999,
        ]
        roofs.append(
            Series(f"limit at {peak / 1e9:.0f} GFLOP/s", [(x, min(peak, x * bandwidth) / 1e9) for x in xs], "roof")
        )
    phases = dict.fromkeys(phase for phase, _, _ in dots)
    series = [Series(phase, [point for own, point, _ in dots if own == phase], "dots") for phase in phases]
    yield Chart.of("roofline", ("FLOP per byte", "GFLOP/s"), series + roofs, log="xy", marks=False)


def time_per_layer(profile: Profile) -> Iterator[Chart]:
    times: dict[int, float] = {}
    for row in (row for row in profile.rows if row["layer"] is not None):
        times[row["layer"]] = times.get(row["layer"], 0) + row["time_us"]
    if times:
        yield Chart.of(f"time per layer: {profile.title}", ("layer", "µs"), [Series("", sorted(times.items()), "bars")])


def _work_done(results: Results, cell: Cell) -> Iterator[tuple[str, Point, float]]:
    m = cell["metrics"]
    for phase in ("prefill", "decode"):
        if results.kind == "layers":
            mine = (phase == "prefill") == (cell["settings"].get("run_type") == "CTX")
            nbytes, flops, seconds = m["bytes"] * mine, m["flops"], m["mean_us"] / 1e6
        else:
            milliseconds = m.get(f"{phase}_time_ms", m.get(f"{phase}_limit_ms")) or 0
            nbytes, flops, seconds = m.get(f"{phase}_bytes"), m.get(f"{phase}_flops"), milliseconds / 1e3
        if nbytes and flops and seconds:
            yield phase, (flops / nbytes, flops / seconds / 1e9), peak_of(results, cell, phase)
