"""The CPUs and memory that this process may use, container limits included."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from lamina.errors import GIB, DoesNotFitError

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUP = Path("/proc/self/cgroup")
OMP_PAUSE_SOFT = 1
SMALLER_MODEL = "try quant int8 or nvfp4, or fewer layers with num_layers"


def usable_cpus() -> int:
    cpus = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpus = len(os.sched_getaffinity(0))
    # Each is [quota, period]. Without a limit, the quota is "max" in cgroup v2 and -1 in v1.
    limits = [_words(group / "cpu.max") for group in _cgroups()]
    limits.append(_words(CGROUP_ROOT / "cpu/cpu.cfs_quota_us") + _words(CGROUP_ROOT / "cpu/cpu.cfs_period_us"))
    for limit in limits:
        if len(limit) == 2 and limit[0].isdigit():
            quota, period = map(int, limit)
            # Rounded down: threads that spin at a barrier use up the quota, and then all of them are throttled.
            cpus = min(cpus, max(1, quota // period))
    return cpus


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sets PyTorch's intra-op thread count, and restores the caller's afterwards."""
    before = torch.get_num_threads()
    if before == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def end_openmp_threads() -> None:
    """Before a fork: GNU OpenMP's child would wait for ever for this thread's helpers, which it does not inherit."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause:
        pause(OMP_PAUSE_SOFT)


def default_threads() -> int:
    """Divides the host's cores among the ranks that torchrun has started on it."""
    return max(1, usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def free_memory() -> int:
    free = psutil.virtual_memory().available
    limits = [(group, "memory.max", "anon") for group in _cgroups()]
    limits.append((CGROUP_ROOT / "memory", "memory.limit_in_bytes", "total_rss"))
    for group, limit_file, usage_key in limits:
        limit = _words(group / limit_file)
        stat = _words(group / "memory.stat")
        if limit and limit[0].isdigit() and usage_key in stat:
            used = int(stat[stat.index(usage_key) + 1])  # Anonymous memory only: the page cache can be reclaimed.
            free = min(free, int(limit[0]) - used)
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space >= 0:
            free = min(free, address_space - process.memory_info().vms)
    return max(free, 0)


def require_memory(what: str, needed: int, way_out: str, free: int | None = None) -> None:
    if free is None:
        free = free_memory()
    if needed > free:
        raise DoesNotFitError(f"{what} needs {needed / GIB:.1f} GiB of memory, {free / GIB:.1f} GiB is free; {way_out}")


def _cgroups() -> Iterator[Path]:
    """This process's cgroup (v2) and its ancestors. A limit on any of them applies."""
    path = next((line.removeprefix("0::") for line in _words(OWN_CGROUP) if line.startswith("0::")), "/")
    relative = Path(path.lstrip("/"))
    for group in (relative, *relative.parents):
        yield CGROUP_ROOT / group


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
