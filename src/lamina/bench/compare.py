"""Compares two result files: the ratio of their times, and whether noise or machine drift could explain it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lamina.bench.formatting import Table, cell_label, number, setting_text, swept_settings
from lamina.bench.results import MACHINE_IDENTITY, CellResult, Results
from lamina.errors import UsageError

SHAPE_SETTINGS = (
    "batch_size",
    "input_length",
    "output_length",
    "run_type",
    "seq_len_q",
    "seq_len_kv_cache",
    "balance_ratio",
)
IGNORED_SETTINGS = ("num_iterations", "warmup_iterations", "run_times", "warmup_times", "seed")
# Student's t at 97.5%, from one degree of freedom on.
T_VALUES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)
# A slowdown of the thread barrier counts as machine drift from the first ratio on, and for the second at most.
MIN_BARRIER_SLOWDOWN = 1.3
MAX_BARRIER_SLOWDOWN = 1.7
MAX_SAMPLES = 10  # Consecutive runs have correlated noise, so they are grouped into this many samples.


@dataclass(frozen=True)
class Change:
    cell: str
    phase: str
    before_ms: float
    after_ms: float
    interval: tuple[float, float] | None  # the 95% confidence interval of the ratio; None with a single sample
    machine_ratio: float  # after / before, for the time of a fixed probe between the timed runs
    verdict: str

    @property
    def ratio(self) -> float:
        return self.after_ms / self.before_ms

    def row(self) -> list[str]:
        interval = "{:.3f} to {:.3f}".format(*self.interval) if self.interval else "-"
        times = [number(self.before_ms), number(self.after_ms)]
        return [self.cell, self.phase, *times, f"{self.ratio:.3f}", interval, f"{self.machine_ratio:.2f}", self.verdict]


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    notes: list[str]
    broken: int  # cells that worked before, and now fail

    @property
    def failed(self) -> bool:
        return self.broken > 0 or any(change.verdict == "REGRESSION" for change in self.changes)

    def table(self) -> Table:
        header = ["cell", "phase", "A ms", "B ms", "B / A", "95% interval", "machine", "verdict"]
        return Table("", header, [change.row() for change in self.changes])


def compare(before: Results, after: Results, threshold: float) -> Comparison:
    if "serving" in (before.kind, after.kind):
        raise UsageError("a run with --request-rate has no repeats to tell noise by; `lamina report` shows each file")
    if before.kind != after.kind or before.kind not in ("bench", "layers"):
        raise UsageError(f"these are {before.kind} and {after.kind} results; give two from bench, or two from layers")
    pairs = _pair_cells(before.cells, after.cells)
    if not pairs:
        raise UsageError("the two files have no cell of the same shape; run both with the same sizes")
    notes = list(_describe_differences(before, after, pairs))
    changes = []
    broken = 0
    swept = swept_settings([new for _, new in pairs])
    for old, new in pairs:
        label = cell_label(new, swept or [name for name in SHAPE_SETTINGS if new.settings.get(name) is not None])
        if not old.succeeded:
            notes.append(f"{label}: not compared, because it failed in A")
        elif not new.succeeded:
            notes.append(f"{label}: not compared, because it failed in B")
            broken += 1
        else:
            phases = [phase for phase in _samples_by_phase(old) if phase in _samples_by_phase(new)]
            changes += [_compare_phase(label, phase, old, new, threshold) for phase in phases]
    return Comparison(changes, notes, broken)


def _compare_phase(label: str, phase: str, old: CellResult, new: CellResult, threshold: float) -> Change:
    """Welch's t-test on the logarithms of the times."""
    old_times = _samples_by_phase(old)[phase]
    new_times = _samples_by_phase(new)[phase]
    before_ms = math.exp(np.log(old_times).mean())
    after_ms = math.exp(np.log(new_times).mean())
    probe = _choose_probe(old, new, phase)
    machine_ratio = _machine_ratio(old, new, probe)
    if min(len(old_times), len(new_times)) < 2:
        return Change(label, phase, before_ms, after_ms, None, machine_ratio, "too few runs to tell")

    old_variance = _variance_of_log_mean(old_times, old, probe)
    new_variance = _variance_of_log_mean(new_times, new, probe)
    variance = old_variance + new_variance
    degrees_of_freedom = variance**2 / (old_variance**2 / (len(old_times) - 1) + new_variance**2 / (len(new_times) - 1))
    t_value = T_VALUES[min(max(1, int(degrees_of_freedom)), len(T_VALUES)) - 1]
    margin = math.exp(t_value * math.sqrt(variance))
    ratio = after_ms / before_ms
    verdict = _verdict(ratio, machine_ratio, margin, threshold)
    return Change(label, phase, before_ms, after_ms, (ratio / margin, ratio * margin), machine_ratio, verdict)


def _verdict(ratio: float, machine_ratio: float, margin: float, threshold: float) -> str:
    """A difference counts only as far as the machine's drift does not explain it."""
    slowdown = ratio / max(1, machine_ratio)
    speedup = min(1, machine_ratio) / ratio
    if slowdown > margin:
        return "REGRESSION" if slowdown > 1 + threshold else "slower"
    return "faster" if speedup > margin else "noise"


def _samples_by_phase(cell: CellResult) -> dict[str, np.ndarray]:
    """Milliseconds. Noise only ever adds time, so each sample is the 10th percentile of a group of runs."""
    iterations = len(cell.samples.get("prefill_times", ()))
    steps = cell.samples.get("step_times") or [time for time in cell.samples.get("decode_times", ()) if time]
    samples = {}
    for phase, times, count in (
        ("prefill", cell.samples.get("prefill_times"), MAX_SAMPLES),
        ("decode", steps, min(MAX_SAMPLES, max(1, iterations))),
        ("layers", cell.samples.get("run_times"), MAX_SAMPLES),
    ):
        if times:
            groups = np.array_split(np.maximum(times, 1e-9), min(count, len(times)))
            samples[phase] = np.array([np.quantile(group, 0.1) for group in groups])
    return samples


def _choose_probe(old: CellResult, new: CellResult, phase: str) -> str | None:
    """The drift probe, recorded in both cells, that measures what bounds this phase."""
    if any(old.settings.get(name) != new.settings.get(name) for name in ("threads", "model")):
        return None
    probes = ["peak_flops"]
    if (new.metrics.get(f"{phase}_bound") or new.metrics.get("bound")) == "bandwidth":
        probes = ["bandwidth_bytes_per_s", "partly_cached_bytes_per_s", "peak_flops"]
    return next((probe for probe in probes if old.controls.get(probe) and new.controls.get(probe)), None)


def _machine_ratio(old: CellResult, new: CellResult, probe: str | None) -> float:
    if probe is None:
        return 1.0
    ratio = _probe_slowdown(old, new, probe)
    if probe == "peak_flops":
        # A virtual machine's cores can move to separate chips. That slows work on shared data, but not the FLOP probe.
        barrier_slowdown = _probe_slowdown(old, new, "barriers_per_s")
        if barrier_slowdown > MIN_BARRIER_SLOWDOWN:
            ratio *= min(barrier_slowdown, MAX_BARRIER_SLOWDOWN)
    return ratio


def _probe_slowdown(old: CellResult, new: CellResult, probe: str) -> float:
    old_rates = old.controls.get(probe)
    new_rates = new.controls.get(probe)
    if not old_rates or not new_rates:
        return 1.0
    return float(np.exp(np.log(old_rates).mean() - np.log(new_rates).mean()))


def _variance_of_log_mean(times: np.ndarray, cell: CellResult, probe: str | None) -> float:
    """Leaves out the spread that the probes before and after each sample explain. Never zero."""
    log_times = np.log(times)
    variance = log_times.var(ddof=1)
    if probe and len(cell.controls[probe]) == len(times) + 1:
        log_rates = np.log(cell.controls[probe])
        without_drift = log_times + (log_rates[1:] + log_rates[:-1]) / 2
        variance = min(variance, without_drift.var(ddof=1))
    return variance / len(times) + 1e-18


def _pair_cells(before: list[CellResult], after: list[CellResult]) -> list[tuple[CellResult, CellResult]]:
    """A pair has the same shape, and agrees on whatever both files sweep. Among several, the most alike is taken."""
    swept_in_both = set(swept_settings(before)) & set(swept_settings(after))
    must_agree = [*SHAPE_SETTINGS, *swept_in_both]

    def key(cell: CellResult) -> str:
        return repr([cell.settings.get(name) for name in must_agree])

    def most_alike(new: CellResult, cells: list[CellResult]) -> CellResult:
        return min(cells, key=lambda old: sum(old.settings.get(name) != value for name, value in new.settings.items()))

    candidates = defaultdict(list)
    for old in before:
        candidates[key(old)].append(old)
    return [(most_alike(new, candidates[key(new)]), new) for new in after if key(new) in candidates]


def _describe_differences(before: Results, after: Results, pairs: list[tuple[CellResult, CellResult]]) -> Iterator[str]:
    machine_changes = _changed(before.machine, after.machine, MACHINE_IDENTITY)
    if machine_changes:
        yield f"The machines differ, so a ratio says little about the change: {', '.join(machine_changes)}"
    else:
        for name in ("bandwidth_bytes_per_s", "peak_flops"):
            ratio = after.machine[name] / before.machine[name]
            if not 0.8 < ratio < 1.25:
                yield f"The machines differ in speed: B's {name} is {ratio:.2f} times A's"

    version_changes = _changed(before.versions, after.versions, after.versions)
    if version_changes:
        yield f"Versions differ: {', '.join(version_changes)}"

    setting_changes = []
    for old, new in pairs:
        if old.ran and new.ran:
            names = [name for name in old.settings | new.settings if name not in IGNORED_SETTINGS]
            setting_changes += _changed(old.settings, new.settings, names)
    if setting_changes:
        yield f"Settings differ: {', '.join(dict.fromkeys(setting_changes))}"

    only_before = len(before.cells) - len({id(old) for old, _ in pairs})
    only_after = len(after.cells) - len(pairs)
    unpaired = only_before + only_after
    if unpaired:
        yield f"{unpaired} {'cell is' if unpaired == 1 else 'cells are'} in only one of the files"


def _changed(old: dict[str, Any], new: dict[str, Any], names: Iterable[str]) -> list[str]:
    return [
        f"{name} {setting_text(old.get(name))} -> {setting_text(new.get(name))}"
        for name in names
        if old.get(name) != new.get(name)
    ]
