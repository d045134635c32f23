"""This machine's two ceilings, memory bandwidth and arithmetic, and the least time that they allow."""

import platform
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch

from lamina import host
from lamina.errors import GIB
from lamina.layers.cost import Cost
from lamina.memory import large_buffer
from lamina.ops import native, probes

ROUNDS = 5  # Noise only ever slows a probe, so the best round counts.
READ_PATTERNS = [(1, 0), (4, 0), (4, 2048), (8, 0), (8, 1024)]  # (streams, prefetch bytes): CPUs differ in their best


@dataclass(frozen=True)
class Limits:
    bandwidth_bytes_per_s: float
    peak_flops: float

    def seconds(self, cost: Cost) -> float:
        return max(cost.bytes / self.bandwidth_bytes_per_s, cost.flops / self.peak_flops)

    def binding(self, cost: Cost) -> str:
        return "bandwidth" if cost.bytes * self.peak_flops >= cost.flops * self.bandwidth_bytes_per_s else "flops"


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    isa: str | None  # None without the native kernels
    threads: int
    memory_bytes: int
    cache_bytes: int  # of the CPU's last level
    limits: Limits

    def describe(self) -> dict[str, Any]:
        fields = asdict(self)
        limits = fields.pop("limits")
        return fields | limits


def measure_machine(threads: int | None = None) -> Machine:
    threads = threads or host.usable_cpus()
    kernels = native.choose_kernels(threads) if native.lib else None
    memory, isa = psutil.virtual_memory().total, kernels.isa if kernels else None
    return Machine("cpu", _cpu_name(), isa, threads, memory, last_level_cache(), _limits(kernels, threads))


@cache
def _limits(kernels: native.Kernels | None, threads: int) -> Limits:
    with host.torch_threads(threads):
        return Limits(measure_bandwidth(kernels), measure_flops(kernels))


def measure_bandwidth(kernels: native.Kernels | None) -> float:
    size = min(max(GIB // 2, 4 * last_level_cache()), 4 * GIB, host.free_memory() // 2) // 4096 * 4096
    data = large_buffer(size).view(torch.float32).fill_(1)
    if kernels is None:
        return size / _best_seconds(data.sum)
    return size / min(_best_seconds(partial(probes.read_memory, kernels, data, *pattern)) for pattern in READ_PATTERNS)


def measure_flops(kernels: native.Kernels | None) -> float:
    if kernels is None:
        square = torch.ones(1024, 1024)
        return 2 * len(square) ** 3 / _best_seconds(lambda: square @ square)
    rounds = 8000 * kernels.threads
    return probes.multiply_add(kernels, rounds) / _best_seconds(lambda: probes.multiply_add(kernels, rounds))


def last_level_cache() -> int:
    sizes = [file.read_text().strip() for file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) * 1024 for size in sizes if size.endswith("K")), default=32 * 2**20)


def _best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    return next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())
