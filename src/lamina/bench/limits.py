"""This machine's two ceilings, memory bandwidth and arithmetic, and the least time that they allow."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch

from lamina.bench.card_limits import card_ceilings, describe_card
from lamina.errors import GIB
from lamina.layers.cost import Cost
from lamina.loader.loaded_model import LoadedModel
from lamina.ops import native, probes
from lamina.utils import host
from lamina.utils.devices import CPU
from lamina.utils.memory import large_buffer

ROUNDS = 5  # The median counts: on a shared machine, a short probe can catch a rate that no run could keep up.
UNCACHED = 6  # A buffer of this many times the CPU's last cache is read from memory.
# Streams and prefetch bytes. CPUs differ in their best.
READ_PATTERNS = [(1, 0), (4, 0), (4, 256), (4, 2048), (8, 0), (8, 1024)]


@dataclass(frozen=True)
class Limits:
    bandwidth_bytes_per_s: float
    peak_flops: float

    @classmethod
    def of(cls, machine: Mapping[str, Any], dot: str) -> "Limits":
        """With the peak of the instructions that the products use."""
        return cls(machine["bandwidth_bytes_per_s"], machine.get(f"{dot}_peak_flops", machine["peak_flops"]))

    def seconds(self, cost: Cost) -> float:
        return max(cost.bytes / self.bandwidth_bytes_per_s, cost.flops / self.peak_flops)

    def binding(self, cost: Cost) -> str:
        return "bandwidth" if cost.bytes * self.peak_flops >= cost.flops * self.bandwidth_bytes_per_s else "flops"


def describe_machine(threads: int, device: torch.device) -> dict[str, Any]:
    if device != CPU:
        return describe_card(device) | {"threads": threads}
    isa = native.choose_kernels(threads).isa if native.lib else None
    sizes = {"memory_bytes": psutil.virtual_memory().total, "cpu_cache_bytes": last_level_cache()}
    return {"device": "cpu", "name": _cpu_name(), "isa": isa, "threads": threads} | sizes


def measure_machine(threads: int, device: torch.device) -> dict[str, Any]:
    """A result file's `machine`. A process measures it once, and its CUDA events belong to that device from then on."""
    if device != CPU:
        torch.cuda.set_device(device)
        return describe_machine(threads, device) | card_ceilings(device)
    kernels = native.choose_kernels(threads) if native.lib else None
    return describe_machine(threads, device) | _ceilings(kernels, threads)


@cache
def _ceilings(kernels: native.Kernels | None, threads: int) -> dict[str, float]:
    with host.torch_threads(threads):
        return {"bandwidth_bytes_per_s": measure_bandwidth(kernels)} | _flop_ceilings(kernels, 4 * ROUNDS)


class DriftProbes:
    """Short probes between the timed runs, named like the ceilings.

    A shared machine's speed drifts, so they replace the ceilings measured before, and tell `compare` of the drift.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._loader, self._kernels = loaded.loader, loaded.kernels
        self.rates: dict[str, list[float]] = {}

    def sample(self) -> None:
        kernels, weights = self._kernels, self._loader.memory
        if kernels is None:
            return
        rates = _flop_ceilings(kernels, rounds=3) | {"barriers_per_s": probes.barriers_per_second(kernels)}
        if len(weights) >= 4 * last_level_cache():  # The weights serve as the buffer.
            floats = weights[: min(len(weights), _probe_bytes()) // 64 * 64].view(torch.float32)
            seconds = min(_seconds(partial(probes.read_memory, kernels, floats, *p), 1) for p in READ_PATTERNS[1:])
            uncached = len(weights) >= _probe_bytes()
            rates["bandwidth_bytes_per_s" if uncached else "partly_cached_bytes_per_s"] = floats.nbytes / seconds
        for name, rate in rates.items():
            self.rates.setdefault(name, []).append(rate)


def rate_against(machine: dict[str, Any], cells: Sequence[dict[str, Any]]) -> None:
    """Takes each ceiling from the cell whose controls sustained the most, and gives every cell its shares of them."""
    for name in machine:
        if rates := [cell["controls"][name] for cell in cells if name in cell.get("controls", {})]:
            machine[name] = max(map(statistics.median, rates))
    for metrics in (cell["metrics"] for cell in cells):
        for phase, unit, measured in (
            ("prefill_", "ms", "prefill_time_ms"),
            ("decode_", "ms", "decode_time_ms"),
            ("", "us", "mean_us"),
        ):
            if f"{phase}bytes" not in metrics:
                continue
            cost, limits = (
                Cost(metrics[f"{phase}bytes"], metrics[f"{phase}flops"]),
                Limits.of(machine, metrics[f"{phase}dot"]),
            )
            least = metrics[f"{phase}limit_{unit}"] = limits.seconds(cost) * (1e3 if unit == "ms" else 1e6)
            metrics[f"{phase}bound"] = limits.binding(cost) if least else None
            if measured in metrics:
                metrics[f"{phase}limit_share"] = least / metrics[measured] if least else None


def _flop_ceilings(kernels: native.Kernels | None, rounds: int) -> dict[str, float]:
    if kernels is None:
        return {"peak_flops": measure_flops(None, rounds)}
    in_use = {"float32": "peak_flops", "int16": "int16_peak_flops", "amx": "amx_peak_flops"}
    dots = list(in_use)[: 1 + list(in_use).index(kernels.dot)]  # Each leaves some products to those before it.
    return {in_use[dot]: measure_flops(replace(kernels, dot=dot), rounds) for dot in dots}


def _probe_bytes() -> int:
    return min(max(GIB // 2, UNCACHED * last_level_cache()), 4 * GIB)


def measure_bandwidth(kernels: native.Kernels | None) -> float:
    size = min(_probe_bytes(), host.free_memory() // 2) // 4096 * 4096
    data = large_buffer(size).view(torch.float32).fill_(1)
    if kernels is None:
        return size / _seconds(data.sum)
    return size / min(_seconds(partial(probes.read_memory, kernels, data, *pattern)) for pattern in READ_PATTERNS)


def measure_flops(kernels: native.Kernels | None, rounds: int = ROUNDS) -> float:
    if kernels is None:
        square = torch.ones(1024, 1024)
        return 2 * len(square) ** 3 / _seconds(lambda: square @ square, rounds)
    work = partial(probes.multiply_add, kernels, 2000 * kernels.threads)
    return work() / _seconds(work, rounds)


@cache
def last_level_cache() -> int:
    sizes = [file.read_text().strip() for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) * 1024 for size in sizes if size.endswith("K")), default=32 * 2**20)


def _seconds(work: Callable[[], object], rounds: int = ROUNDS) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    return next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())
