"""How layers get their weights. Building a model checks and sizes every tensor; `Loader.load` then reads them."""

import time
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lamina.checkpoint.rows import Rows
from lamina.checkpoint.sources import Indices, Reader, Source, Spread
from lamina.memory import HeadStart, large_buffer
from lamina.ops.matrix import Matrix, round_up

ALIGNMENT = 64  # a cache line


@dataclass
class Loader:
    source: Source
    dtype: torch.dtype
    packed: bool  # for the native kernels
    head_start: HeadStart | None = None
    nbytes: int = 0  # of all that the model has asked for
    seconds: float = 0.0  # that loading took
    used: set[str] = field(default_factory=set)
    pending: list[tuple[Matrix, Rows]] = field(default_factory=list)

    @property
    def pending_bytes(self) -> int:
        return sum(round_up(matrix.nbytes, ALIGNMENT) for matrix, _ in self.pending)

    def load(self) -> None:
        """Reads and packs the matrices, block by block, into one buffer."""
        if not self.pending:
            return
        started, head_start, self.head_start = time.perf_counter(), self.head_start, None
        memory = (head_start.buffer if head_start else large_buffer)(self.pending_bytes)
        for matrix, rows in self.pending:
            matrix.place(memory[: matrix.nbytes])
            memory = memory[round_up(matrix.nbytes, ALIGNMENT) :]
            for start, stop in matrix.blocks():
                matrix.write(start, rows.read(start, stop))
        self.pending.clear()
        self.seconds += time.perf_counter() - started


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix: `weights / "mlp" / "up_proj"`."""

    loader: Loader
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return Weights(self.loader, f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.loader.source.names

    def base(self, name: str) -> "Weights":
        """The model's body: under `name`, or right here in a checkpoint that was saved without a head."""
        inner, names = self / name, self.loader.source.names
        for body in (inner / "language_model", inner):  # The first is that of a multimodal model.
            if any(stored.startswith(body.prefix) for stored in names):
                return body
        return self if names else inner

    def open(self, name: str, shape: tuple[int, ...], spread: Spread | Indices) -> Reader:
        self.loader.used.add(self.prefix + name)
        return self.loader.source.open(self.prefix + name, shape, spread)

    def small(self, name: str, *shape: int, mean: float = 0.0) -> Tensor:
        """A norm's weight, a bias or the like: read at once, as float32. A random one lies around `mean`."""
        tensor = self.open(name, shape, Spread(mean, 0.05))(slice(None))
        return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def indices(self, name: str, *shape: int, limit: int) -> Tensor:
        """A table of integers in [0, limit): read at once, as int32."""
        return self.open(name, shape, Indices(limit))(slice(None)).to(torch.int32, copy=True)

    def rows(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> Rows:
        """`transposed` says that the checkpoint has it as [inputs, outputs]."""
        spread = Spread(0.0, inputs**-0.5)  # A product then keeps its input's size.
        if transposed:
            read_columns = self.open(name, (inputs, outputs), spread)
            return Rows(outputs, inputs, lambda start, stop: read_columns((slice(None), slice(start, stop))).T)
        read = self.open(name, (outputs, inputs), spread)
        return Rows(outputs, inputs, lambda start, stop: read(slice(start, stop)))

    def keep(self, tensor: Tensor) -> Tensor:
        """Counts a small tensor among the model's weights."""
        self.loader.nbytes += tensor.nbytes
        return tensor

    def matrix(self, rows: Rows) -> Matrix:
        """The matrix that `Loader.load` will fill with these rows."""
        matrix = Matrix(rows.outputs, rows.inputs, self.loader.dtype, self.loader.packed)
        self.loader.pending.append((matrix, rows))
        self.loader.nbytes += matrix.nbytes
        return matrix
