"""The roofline model: the least time that some work can take, given a machine's bandwidth and peak FLOP/s."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lamina.bench.results import CellResult, Metrics

# The prefix of a phase's metrics, their unit of time, and the measured time. `lamina layers` uses no prefix.
PHASES = [("prefill_", "ms", "prefill_time_ms"), ("decode_", "ms", "decode_time_ms"), ("", "us", "mean_us")]
UNITS_PER_SECOND = {"ms": 1e3, "us": 1e6}


@dataclass(frozen=True)
class Limits:
    bandwidth_bytes_per_s: float
    peak_flops: float

    @classmethod
    def of(cls, machine: Mapping[str, Any], compute_type: str | None) -> "Limits":
        """Takes the peak FLOP/s of the matmuls' compute type, or float32's if the machine lists none for it."""
        peak_flops = machine.get(f"{compute_type}_peak_flops", machine["peak_flops"])
        return cls(machine["bandwidth_bytes_per_s"], peak_flops)

    @classmethod
    def for_phase(cls, machine: Mapping[str, Any], metrics: Metrics, phase: str) -> "Limits":
        return cls.of(machine, metrics.get(f"{phase}_dot") or metrics.get("dot"))

    def seconds(self, nbytes: float, flops: float) -> float:
        return max(nbytes / self.bandwidth_bytes_per_s, flops / self.peak_flops)

    def bound(self, nbytes: float, flops: float) -> str:
        """Whether the work is memory-bound or compute-bound."""
        return "bandwidth" if nbytes * self.peak_flops >= flops * self.bandwidth_bytes_per_s else "flops"


def add_limit_metrics(machine: Mapping[str, Any], metrics: Metrics) -> None:
    """Adds each phase's least time, what bounds it, and that time's share of the measured one."""
    for prefix, unit, measured in PHASES:
        if f"{prefix}bytes" not in metrics:
            continue
        nbytes = metrics[f"{prefix}bytes"]
        flops = metrics[f"{prefix}flops"]
        limits = Limits.of(machine, metrics[f"{prefix}dot"])
        least_time = limits.seconds(nbytes, flops) * UNITS_PER_SECOND[unit]
        metrics[f"{prefix}limit_{unit}"] = least_time
        metrics[f"{prefix}bound"] = limits.bound(nbytes, flops) if least_time else None
        if measured in metrics:
            metrics[f"{prefix}limit_share"] = least_time / metrics[measured] if least_time else None


def update_limits(machine: dict[str, Any], cells: Sequence[CellResult]) -> None:
    """Sets each of the machine's ceilings to the best median of any cell's drift probes, and rates every cell anew."""
    for name in machine:
        medians = [statistics.median(cell.controls[name]) for cell in cells if name in cell.controls]
        if medians:
            machine[name] = max(medians)
    for cell in cells:
        add_limit_metrics(machine, cell.metrics)
