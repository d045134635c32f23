"""A GPU's sizes and memory, and its ceilings as PyTorch's reductions and GEMMs reach them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any, Self

import torch

from lamina.quant.fp8 import FP8

FIRST_WITH_FP8 = (8, 9)  # compute capability
ROUNDS = 7
CACHE_MULTIPLE = 32  # The bandwidth probe reads this many times the L2 cache, so that its launch does not count.
SIDE_PER_MULTIPROCESSOR = 64  # of the square GEMMs, so that their tiles fill every wave


@dataclass(frozen=True)
class Gpu:
    """What decides which kernels run on it, and in what sizes."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes that one block may have

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        gpu: Any = torch.cuda.get_device_properties(device)  # PyTorch's annotations lack the last of these.
        return cls((gpu.major, gpu.minor), gpu.multi_processor_count, gpu.shared_memory_per_block_optin)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= FIRST_WITH_FP8


def free_memory(device: torch.device) -> int:
    cached_by_pytorch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_by_pytorch


class AllocatorTracker:
    """What PyTorch's allocator counts on the current GPU."""

    def __enter__(self) -> Self:
        torch.cuda.reset_peak_memory_stats()
        self._before = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *_: object) -> None:
        self.held = torch.cuda.memory_allocated() - self._before
        self.peak = torch.cuda.max_memory_allocated() - self._before


@cache
def measure_ceilings(device: torch.device) -> dict[str, float]:
    gpu = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device):
        data = torch.ones(min(CACHE_MULTIPLE * gpu.L2_cache_size, free_memory(device) // 2) // 4, device=device)
        ceilings = {"bandwidth_bytes_per_s": data.nbytes / _median_seconds(data.sum)}
        del data
        side = SIDE_PER_MULTIPROCESSOR * gpu.multi_processor_count
        square = torch.randn(side, side, device=device)
        dtypes = {
            "peak_flops": torch.float32,
            "bfloat16_peak_flops": torch.bfloat16,
            "float16_peak_flops": torch.float16,
        }
        for name, dtype in dtypes.items():
            x = square.to(dtype)
            ceilings[name] = 2 * side**3 / _median_seconds(partial(torch.mm, x, x.T))
        if Gpu.of(device).has_fp8:
            x = square.to(FP8)
            one = torch.ones((), device=device)
            gemm = partial(torch._scaled_mm, x, x.T, one, one, out_dtype=torch.bfloat16)
            ceilings["fp8_peak_flops"] = 2 * side**3 / _median_seconds(gemm)
    return ceilings


def _median_seconds(work: Callable[[], object]) -> float:
    """The rounds are queued back to back, behind one that warms up."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) / 1000
