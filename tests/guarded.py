"""Runs native ops with guard bytes around every buffer, so that a stray read or write shows."""

import os
from contextlib import contextmanager

import torch

from lamina.ops import native
from lamina.ops.tape import Tape

GUARD = 0 if "libasan" in os.environ.get("LD_PRELOAD", "") else 256  # Its own guards catch reads too.
POISON = 0xFF  # NaN in every float format


class GuardedTape(Tape):
    def __init__(self, kernels):
        super().__init__(kernels)
        self._guarded = []

    def empty(self, *shape, dtype=torch.float32):
        block = torch.full((torch.Size(shape).numel() * dtype.itemsize + 2 * GUARD,), POISON, dtype=torch.uint8)
        self._guarded.append(block)
        return block[GUARD : len(block) - GUARD].view(dtype).view(shape)

    def copy(self, tensor):
        return None if tensor is None else self.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def _call_reference(self, op, args, kwargs):
        raise AssertionError(f"{op.name} did not run on a kernel")

    def check_guards(self):
        for block in self._guarded:
            assert (block[:GUARD] == POISON).all()
            assert (block[len(block) - GUARD :] == POISON).all()


@contextmanager
def guarded(kernels):
    """Give inputs guards too, with `tape.copy(tensor)`."""
    tape = GuardedTape(kernels)
    with tape.running():
        yield tape
    tape.check_guards()


def assert_close(actual, expected, tolerance=1e-5):
    """Against a float64 result, relative to its largest value."""
    assert expected.dtype == torch.float64
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def dots_of(kernels):
    """The portable level has a slow form of each."""
    return ["amx", "int16", "float32"] if kernels.isa == "portable" else native.lib.dots(kernels.isa)
