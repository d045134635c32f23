"""Small native runs that find out what the machine can do."""

import statistics
from functools import cache

import torch
from torch import Tensor

from lamina.ops import native
from lamina.ops.linear import linear
from lamina.ops.matrix import PackedWeight
from lamina.ops.tape import Tape


def read_memory(kernels: native.Kernels, data: Tensor, streams: int, prefetch_bytes: int) -> float:
    """Reads every cache line of a float32 buffer once, and returns the sum of the lines' first values."""
    native.check(streams >= 1, "a stream")
    tape = Tape(kernels)
    sums = tape.empty(kernels.threads).zero_()
    address = tape.address(data, len(data))
    tape.add(
        native.lib.ReadProbe(
            data=address, floats=len(data), streams=streams, prefetch_bytes=prefetch_bytes, sums=sums.data_ptr()
        )
    )
    return float(sums.sum())


def multiply_add(kernels: native.Kernels, rounds: int) -> int:
    """Keeps every thread's multiply-add units full, and returns the floating-point operations done."""
    tape = Tape(kernels)
    sums = tape.empty(kernels.threads).zero_()
    tape.add(native.lib.FlopProbe(rounds=rounds, dot=native.lib.Dot[kernels.dot], sums=sums.data_ptr()))
    return rounds * native.lib.PROBE_FLOPS * {"float32": 1, "int16": 2, "amx": 16}[kernels.dot]


def barriers_per_second(kernels: native.Kernels, count: int = 500) -> float:
    """How quickly the threads hear from each other."""
    entries, sums = native.lib.Tape(kernels.isa, kernels.threads), torch.zeros(kernels.threads)
    empty = native.lib.FlopProbe(rounds=0, sums=sums.data_ptr())
    for _ in range(count):
        empty.add_to(entries)
    return 1 / max(1e-9, statistics.median(entries.run(0, count, 1, True)))


@cache
def multiplies_rightly(kernels: native.Kernels) -> bool:
    """Holds one small product against PyTorch's."""
    numbers = torch.randn(120, 200, generator=torch.Generator().manual_seed(0))
    x, weight = numbers[:49], numbers[49:].bfloat16()
    with Tape(kernels).running():
        y = linear(x, PackedWeight.of(weight))
    return torch.allclose(y, x @ weight.float().T, rtol=0, atol=0.02)
