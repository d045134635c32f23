"""Runs native kernels with guard bytes around every buffer, so that a stray read or write shows."""

import os
from contextlib import contextmanager

import torch

from lamina.backends.cpu import native
from lamina.backends.cpu.tape import Tape
from lamina.backends.cpu.weight import PanelWeight
from lamina.checkpoint.lazy import LazyTensor
from lamina.ops.weight import WeightSpec

# AddressSanitizer's own guards catch reads too, but only if they begin where the buffer ends.
GUARD_BYTES = 0 if "libasan" in os.environ.get("LD_PRELOAD", "") else 256
POISON = 0xFF  # NaN in every float format


class GuardedTape(Tape):
    """Runs each op at once, and raises if one has no kernel."""

    def __init__(self, config):
        super().__init__(config, immediate=True, strict=True)
        self._blocks = []

    def empty(self, *shape, dtype=torch.float32):
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        block = torch.full((nbytes + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8)
        self._blocks.append(block)
        return block[GUARD_BYTES : GUARD_BYTES + nbytes].view(dtype).view(shape)

    def copy(self, tensor):
        return self.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def pack(self, matrix, num_matrices=1, gated=False, compress=False):
        """A tensor or a `LazyTensor` as panels, between guards."""
        if isinstance(matrix, torch.Tensor):
            matrix = LazyTensor.of(matrix)
        order = None if matrix.order is None else matrix.order.int()
        spec = WeightSpec(matrix.scheme, matrix.rows // num_matrices, matrix.columns, num_matrices, gated, order)
        weight = PanelWeight(spec, self.config if compress else None)
        weight.load(self.empty(weight.nbytes, dtype=torch.uint8), matrix.read)
        return weight

    def check_guards(self):
        for block in self._blocks:
            assert (block[:GUARD_BYTES] == POISON).all()
            assert (block[len(block) - GUARD_BYTES :] == POISON).all()


@contextmanager
def guarded(config):
    """Give inputs guards too, with `tape.copy(tensor)` and `tape.pack(matrix)`."""
    tape = GuardedTape(config)
    with tape.running():
        yield tape
    tape.check_guards()


def assert_close(actual, expected, tolerance=1e-5):
    """Against a float64 result, relative to its amax."""
    assert expected.dtype == torch.float64
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def compute_types_of(config):
    """The portable ISA has a slow software model of each."""
    return ["amx", "int8", "int16", "float32"] if config.isa == "portable" else native.lib.compute_types(config.isa)
