"""The CPUs and memory that this process may use, container limits included."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from lamina.errors import GIB, DoesNotFitError

CGROUP_ROOT = Path("/sys/fs/cgroup")
SMALLER_MODEL = "try quant int8 or nvfp4, or fewer layers with num_layers"
OWN_CGROUP = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_words(group / "cpu.max") for group in _cgroups()]
    quotas.append(_words(CGROUP_ROOT / "cpu/cpu.cfs_quota_us") + _words(CGROUP_ROOT / "cpu/cpu.cfs_period_us"))
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            # Rounded down: threads that spin at barriers past their quota are throttled together.
            cpus = min(cpus, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cpus


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Gives PyTorch's ops this many threads, and then puts the program's own setting back."""
    before = torch.get_num_threads()
    if before == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def default_threads() -> int:
    """The ranks that torchrun starts on a host share out its cores."""
    return max(1, usable_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def free_memory() -> int:
    free = psutil.virtual_memory().available
    limits = [(group, "memory.max", "anon") for group in _cgroups()]
    limits.append((CGROUP_ROOT / "memory", "memory.limit_in_bytes", "total_rss"))
    for group, limit_file, usage_key in limits:
        limit, stat = _words(group / limit_file), _words(group / "memory.stat")
        if limit and limit[0].isdigit() and usage_key in stat:  # Cached files are given up on demand.
            free = min(free, int(limit[0]) - int(stat[stat.index(usage_key) + 1]))
    if hasattr(psutil, "RLIMIT_AS") and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        free = min(free, cap - psutil.Process().memory_info().vms)
    return max(free, 0)


def require_memory(what: str, needed: int, way_out: str, free: int | None = None) -> None:
    free = free_memory() if free is None else free
    if needed > free:
        raise DoesNotFitError(f"{what} needs {needed / GIB:.1f} GiB of memory, {free / GIB:.1f} GiB is free; {way_out}")


def _cgroups() -> Iterator[Path]:
    """This process's version 2 group and its ancestors: a limit on any of them binds."""
    own = next((word[3:] for word in _words(OWN_CGROUP) if word.startswith("0::")), "/")
    relative = Path(own.lstrip("/"))
    for group in (relative, *relative.parents):
        yield CGROUP_ROOT / group


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
