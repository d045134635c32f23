"""Did a change help? Ratios of time between two result files, with what noise could explain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lamina.bench.results import SAME_MACHINE, Results
from lamina.bench.tables import Table, label, number, setting, swept
from lamina.errors import UsageError

Cell = dict[str, Any]
WORK = ("batch_size", "input_length", "output_length", "run_type", "seq_len_q", "seq_len_kv_cache", "balance_ratio")
UNIMPORTANT = ("num_iterations", "warmup_iterations", "run_times", "warmup_times", "seed")
# Student's t at 97.5%, from one degree of freedom on.
T_VALUES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)
LEAST_DISTANCE, MOST_FOR_DISTANCE = 1.3, 1.7  # The change in a barrier's time that counts, and the most it explains.
BATCHES = 10  # Neighbouring runs share their noise, so many short ones count as this few.


@dataclass(frozen=True)
class Change:
    cell: str
    phase: str
    before_ms: float
    after_ms: float
    interval: tuple[float, float] | None  # 95%, of after / before; None with a single sample
    machine_ratio: float  # how much longer a fixed probe took, between the same timed runs
    verdict: str

    @property
    def ratio(self) -> float:
        return self.after_ms / self.before_ms

    @property
    def span(self) -> str:
        return "{:.3f} to {:.3f}".format(*self.interval) if self.interval else "-"


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    notes: list[str]
    broken: int  # cells that worked before, and now fail

    @property
    def failed(self) -> bool:
        return bool(self.broken) or any(change.verdict == "REGRESSION" for change in self.changes)

    def table(self) -> Table:
        rows = [
            [
                c.cell,
                c.phase,
                number(c.before_ms),
                number(c.after_ms),
                f"{c.ratio:.3f}",
                c.span,
                f"{c.machine_ratio:.2f}",
                c.verdict,
            ]
            for c in self.changes
        ]
        return Table("", ["cell", "phase", "A ms", "B ms", "B / A", "95% interval", "machine", "verdict"], rows)


def compare(before: Results, after: Results, threshold: float) -> Comparison:
    if before.kind != after.kind or before.kind not in ("bench", "layers"):
        raise UsageError(f"these are {before.kind} and {after.kind} results; give two from bench, or two from layers")
    pairs = _pairs(before.cells, after.cells)
    if not pairs:
        raise UsageError("the two files have no cell of the same shape; run both with the same sizes")
    notes, changes, broken = list(_differences(before, after, pairs)), [], 0
    differing = swept([new for _, new in pairs])
    for old, new in pairs:
        name = label(new, differing or [n for n in WORK if new["settings"].get(n) is not None])
        if not (_is_sound(old) and _is_sound(new)):
            broken += _is_sound(old)
            notes.append(f"{name}: not compared, because it failed in {'B' if _is_sound(old) else 'A'}")
            continue
        changes += [_change(name, phase, old, new, threshold) for phase in _series(old) if phase in _series(new)]
    return Comparison(changes, notes, broken)


def _change(cell: str, phase: str, old: Cell, new: Cell, threshold: float) -> Change:
    a, b, control = _series(old)[phase], _series(new)[phase], _control_name(old, new, phase)
    times, machine = (math.exp(np.log(a).mean()), math.exp(np.log(b).mean())), _machine_ratio(old, new, control)
    if min(len(a), len(b)) < 2:
        return Change(cell, phase, *times, None, machine, "too few runs to tell")
    parts = [_log_variance(a, old, control), _log_variance(b, new, control)]
    freedom = sum(parts) ** 2 / (parts[0] ** 2 / (len(a) - 1) + parts[1] ** 2 / (len(b) - 1))  # Welch's
    margin = math.exp(T_VALUES[min(max(1, int(freedom)), len(T_VALUES)) - 1] * math.sqrt(sum(parts)))
    ratio = times[1] / times[0]
    # A difference counts only as far as the machine's own change does not explain it.
    slower, faster = ratio / max(1, machine), min(1, machine) / ratio
    verdict = "slower" if slower > margin else "faster" if faster > margin else "noise"
    if verdict == "slower" and slower > 1 + threshold:
        verdict = "REGRESSION"
    return Change(cell, phase, *times, (ratio / margin, ratio * margin), machine, verdict)


def _series(cell: Cell) -> dict[str, np.ndarray]:
    """Milliseconds, in a few samples each. Noise only ever adds time, so a sample is the low end of its steps."""
    samples, series = cell.get("samples", {}), {}
    count = len(samples.get("prefill_times", ()))
    steps = samples.get("step_times") or [time for time in samples.get("decode_times", ()) if time]
    for phase, times, batches in (
        ("prefill", samples.get("prefill_times"), BATCHES),
        ("decode", steps, min(BATCHES, count) if count > 1 else 1),
        ("layers", samples.get("run_times"), BATCHES),
    ):
        if times:
            parts = np.array_split(np.maximum(times, 1e-9), min(batches, len(times)))
            series[phase] = np.array([np.quantile(part, 0.1) for part in parts])
    return series


def _control_name(old: Cell, new: Cell, phase: str) -> str | None:
    """The probe that this phase's speed follows."""
    if any(old["settings"].get(name) != new["settings"].get(name) for name in ("threads", "model")):
        return None
    bound = new["metrics"].get(f"{phase}_bound") or new["metrics"].get("bound")
    names = ["bandwidth_bytes_per_s", "partly_cached_bytes_per_s"] * (bound == "bandwidth") + ["peak_flops"]
    return next((name for name in names if all(cell.get("controls", {}).get(name) for cell in (old, new))), None)


def _machine_ratio(old: Cell, new: Cell, control: str | None) -> float:
    def ratio(name: str | None) -> float:
        rates = [cell.get("controls", {}).get(name) for cell in (old, new)]
        return float(np.exp(np.log(rates[0]).mean() - np.log(rates[1]).mean())) if all(rates) else 1.0

    # A virtual machine's cores can move to separate chips. Work on shared data then slows, and arithmetic does not.
    apart = min(MOST_FOR_DISTANCE, max(1, ratio("barriers_per_s"))) if control == "peak_flops" else 1
    return ratio(control) * (apart if apart > LEAST_DISTANCE else 1)


def _log_variance(times: np.ndarray, cell: Cell, control: str | None) -> float:
    """Of the mean. Where the probes before and after each sample explain a part of its spread, that is left out."""
    logs, rates = np.log(times), np.log(cell.get("controls", {}).get(control, []))
    steadied = logs + (rates[1:] + rates[:-1]) / 2 if len(rates) == len(logs) + 1 else logs
    return min(logs.var(ddof=1), steadied.var(ddof=1)) / len(logs) + 1e-18


def _pairs(before: list[Cell], after: list[Cell]) -> list[tuple[Cell, Cell]]:
    """Cells of one shape; among several, those that agree on whatever both files sweep."""
    names = [*WORK, *set(swept(before)) & set(swept(after))]

    def key(cell: Cell) -> str:
        return repr([cell["settings"].get(name) for name in names])

    by_key: dict[str, list[Cell]] = {}
    for cell in before:
        by_key.setdefault(key(cell), []).append(cell)

    def distance(old: Cell, new: Cell) -> int:
        return sum(old["settings"].get(name) != value for name, value in new["settings"].items())

    return [(min(by_key[key(new)], key=lambda old: distance(old, new)), new) for new in after if key(new) in by_key]


def _differences(before: Results, after: Results, pairs: list[tuple[Cell, Cell]]) -> Iterator[str]:
    def changed(a: dict[str, Any], b: dict[str, Any], names: Any) -> list[str]:
        return [
            f"{name} {setting(a.get(name))} -> {setting(b.get(name))}" for name in names if a.get(name) != b.get(name)
        ]

    if machine := changed(before.machine, after.machine, SAME_MACHINE):
        yield f"The machines differ, so a ratio says little about the change: {', '.join(machine)}"
    for name in ("bandwidth_bytes_per_s", "peak_flops"):
        if not machine and not 0.8 < (ratio := after.machine[name] / before.machine[name]) < 1.25:
            yield f"The machines differ in speed: B's {name} is {ratio:.2f} times A's"
    if versions := changed(before.versions, after.versions, after.versions):
        yield f"Versions differ: {', '.join(versions)}"
    sound = [(old["settings"], new["settings"]) for old, new in pairs if "error" not in old and "error" not in new]
    settings = {text: None for a, b in sound for text in changed(a, b, [n for n in a | b if n not in UNIMPORTANT])}
    if settings:
        yield f"Settings differ: {', '.join(settings)}"
    if alone := len(before.cells) - len({id(old) for old, _ in pairs}) + len(after.cells) - len(pairs):
        yield f"{alone} {'cell is' if alone == 1 else 'cells are'} in only one of the files"


def _is_sound(cell: Cell) -> bool:
    return "error" not in cell and cell.get("check", {}).get("passed", True)
