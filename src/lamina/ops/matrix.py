"""A weight matrix in its storage format: plain rows, or the kernels' panels (csrc/kernels/panels.h)."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.ops import native
from lamina.ops.tape import Tape

CHUNK = 128  # Inputs that the kernels multiply in one go.
PANEL = 32  # Rows of the matrix, which are columns of the output.
GROUP_DEPTH = 2  # The kernels read inputs two at a time.
BLOCK_WEIGHTS = 1 << 20  # Whatever converts a matrix takes about this many weights at a time.
CARD_BLOCK_WEIGHTS = 1 << 26  # On a GPU, launches cost more than cache misses.


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class PackedWeight:
    """[outputs, inputs]. It knows its size from the start, and has no memory until `place` gives it some."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, packed: bool) -> None:
        self.outputs, self.inputs, self.dtype, self.packed = outputs, inputs, dtype, packed
        self._stored_shape: tuple[int, ...] = (outputs, inputs)
        if packed:
            word = 2 if dtype == torch.bfloat16 else 1  # A column's inputs that lie side by side.
            self._stored_shape = (round_up(outputs, PANEL) // PANEL, round_up(inputs, GROUP_DEPTH) // word, PANEL, word)
        self.format, self.data = native.dtype_name(dtype), torch.empty(0, dtype=dtype)
        self.names: tuple[str, ...] = ()  # of the checkpoint's modules that it holds
        self.on_input: Callable[[Tensor], Tensor] | None = None  # an op that measures or rounds what it multiplies
        self.input_scale: float | None = None  # with which that op rounds to fp8

    @classmethod
    def of(cls, weight: Tensor, packed: bool = True) -> "PackedWeight":
        matrix = cls(weight.shape[0], weight.shape[1], weight.dtype, packed)
        matrix.place(torch.empty(matrix.nbytes, dtype=torch.uint8))
        for start, stop in matrix.blocks():
            matrix.write(start, weight[start:stop])
        return matrix

    @property
    def nbytes(self) -> int:
        return math.prod(self._stored_shape) * self.dtype.itemsize

    @property
    def panel_bytes(self) -> int:
        return self.nbytes // self._stored_shape[0]

    @property
    def block_weights(self) -> int:
        return BLOCK_WEIGHTS if self.data.is_cpu else CARD_BLOCK_WEIGHTS

    def place(self, memory: Tensor) -> None:
        self.data = memory.view(self.dtype).view(self._stored_shape)

    def admit(self, x: Tensor) -> Tensor:
        return self.on_input(x) if self.on_input else x

    def product(self, x: Tensor, first: int = 0, end: int | None = None) -> Tensor:
        """x @ rows.T in PyTorch, for the rows from a panel's edge to `end`."""
        return torch.cat([x @ self.read(start, stop).T for start, stop in self.blocks(first, end)], dim=1)

    def blocks(self, first: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
        """Ranges of rows that start on a panel's edge, small enough to convert at once."""
        size = round_up(max(1, self.block_weights // self.inputs), PANEL)
        end = self.outputs if end is None else end
        for start in range(first, end, size):
            yield start, min(start + size, end)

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

    def groups(self, count: int, chosen: Tensor) -> Tensor:
        """Some of `count` equal groups of rows, as [*chosen.shape, rows, inputs]. Not for 16- or 32-bit panels."""
        return self.data.unflatten(0, (count, -1))[chosen]

    def describe(self, tape: Tape) -> Any:
        return native.lib.Matrix(
            panels=tape.address(self.data, *self._stored_shape, dtype=self.dtype),
            format=native.lib.Format[self.format],
            outputs=self.outputs,
            inputs=self.inputs,
            panel_bytes=self.panel_bytes,
        )


def _as_words(tensor: Tensor) -> Tensor:
    """Fuses the last dimension into one integer, which PyTorch transposes several times faster."""
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.shape[-1] * tensor.element_size()]).squeeze(-1)
