"""A GPU's own ceilings, measured with PyTorch's reductions and products."""

import statistics
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch

from lamina.ops.card import FIRST_WITH_FP8
from lamina.ops.kv_formats import FP8
from lamina.utils import devices

ROUNDS = 7
UNCACHED = 32  # The buffer is this many times the card's L2 cache: a launch is then lost in the time of a read.
SIDE_BY_MULTIPROCESSOR = 64  # Square products whose tiles fill every wave.


def describe_card(device: torch.device) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(device)
    names = {"device": "cuda", "name": card.name, "isa": f"sm_{card.major}{card.minor}"}
    return names | {"memory_bytes": card.total_memory, "gpu_cache_bytes": card.L2_cache_size}


@cache
def card_ceilings(device: torch.device) -> dict[str, float]:
    card = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device):
        data = torch.ones(min(UNCACHED * card.L2_cache_size, devices.free_memory(device) // 2) // 4, device=device)
        ceilings = {"bandwidth_bytes_per_s": data.nbytes / _seconds(data.sum)}
        del data
        side = SIDE_BY_MULTIPROCESSOR * card.multi_processor_count
        square, one = torch.randn(side, side, device=device), torch.ones((), device=device)
        dtypes = {"": torch.float32, "bfloat16_": torch.bfloat16, "float16_": torch.float16}
        for prefix, dtype in (dtypes | ({"fp8_": FP8} if (card.major, card.minor) >= FIRST_WITH_FP8 else {})).items():
            x = square.to(dtype)
            product = partial(torch._scaled_mm, x, x.T, one, one, out_dtype=torch.bfloat16)
            seconds = _seconds(product if dtype == FP8 else partial(torch.mm, x, x.T))
            ceilings[f"{prefix}peak_flops"] = 2 * side**3 / seconds
    return ceilings


def _seconds(work: Callable[[], object]) -> float:
    """The rounds are queued back to back, behind one that warms up."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for mark in marks:
        work()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) / 1000
