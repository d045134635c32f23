"""A weight matrix in its storage format: plain rows, or the kernels' panels (csrc/kernels/panels.h)."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.ops import native
from lamina.ops.tape import Tape

PANEL = 32  # Rows of the matrix, which are columns of the output.
GROUP_DEPTH = 2  # The kernels read inputs two at a time.
BLOCK_WEIGHTS = 1 << 20  # Whatever converts a matrix takes about this many weights at a time.


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Matrix:
    """[outputs, inputs]. It knows its size from the start, and has no memory until `place` gives it some."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, packed: bool) -> None:
        self.outputs, self.inputs, self.dtype, self.packed = outputs, inputs, dtype, packed
        self._stored_shape: tuple[int, ...] = (outputs, inputs)
        if packed:
            word = 2 if dtype == torch.bfloat16 else 1  # A column's inputs that lie side by side.
            self._stored_shape = (round_up(outputs, PANEL) // PANEL, round_up(inputs, GROUP_DEPTH) // word, PANEL, word)
        self.data = torch.empty(0, dtype=dtype)

    @classmethod
    def of(cls, weight: Tensor, packed: bool = True) -> "Matrix":
        matrix = cls(weight.shape[0], weight.shape[1], weight.dtype, packed)
        matrix.place(torch.empty(matrix.nbytes, dtype=torch.uint8))
        for start, stop in matrix.blocks():
            matrix.write(start, weight[start:stop])
        return matrix

    @property
    def nbytes(self) -> int:
        return math.prod(self._stored_shape) * self.dtype.itemsize

    def place(self, memory: Tensor) -> None:
        self.data = memory.view(self.dtype).view(self._stored_shape)

    def blocks(self) -> Iterator[tuple[int, int]]:
        """Ranges of rows that start on a panel's edge, small enough to convert in the CPU's cache."""
        size = round_up(max(1, BLOCK_WEIGHTS // self.inputs), PANEL)
        for start in range(0, self.outputs, size):
            yield start, min(start + size, self.outputs)

    def write(self, start: int, rows: Tensor) -> None:
        """Stores one of `blocks`."""
        if not self.packed:
            self.data[start : start + len(rows)] = rows
            return
        rows = rows.to(self.dtype)
        if len(rows) % PANEL or self.inputs % GROUP_DEPTH:
            rows = pad(rows, (0, -self.inputs % GROUP_DEPTH, 0, -len(rows) % PANEL))
        panels = _as_words(self.data[start // PANEL :][: len(rows) // PANEL])
        words = _as_words(rows.contiguous().view(len(panels), PANEL, -1, self.data.shape[3]))
        panels.copy_(words.transpose(1, 2))

    def read(self, start: int, stop: int) -> Tensor:
        """One of `blocks`, as float32."""
        if not self.packed:
            return self.data[start:stop].float()
        panels = self.data[start // PANEL : round_up(stop, PANEL) // PANEL]
        rows = _as_words(panels).transpose(1, 2).contiguous().view(self.dtype).flatten(0, 1)
        return rows[: stop - start, : self.inputs].float()

    def gather(self, rows: Tensor) -> Tensor:
        """Any rows, as float32."""
        if not self.packed:
            return self.data[rows].float()
        return self.data[rows // PANEL, :, rows % PANEL].flatten(1)[:, : self.inputs].float()

    def describe(self, tape: Tape) -> Any:
        return native.lib.Matrix(
            panels=tape.address(self.data, *self._stored_shape, dtype=self.dtype),
            format=native.format_of(self.dtype),
            outputs=self.outputs,
            inputs=self.inputs,
            panel_bytes=self.nbytes // self._stored_shape[0],
        )


def _as_words(tensor: Tensor) -> Tensor:
    """Fuses the last dimension into one integer, which PyTorch transposes several times faster."""
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.shape[-1] * tensor.element_size()]).squeeze(-1)
