"""Keeps the matrices that a model has asked for, and fills them when the model is first needed."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lamina.checkpoint.formats import FormatChooser, Formats
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.sources import Source
from lamina.errors import CheckpointError
from lamina.ops import native
from lamina.ops.card import Card
from lamina.ops.collective import Sharding
from lamina.ops.fp8_rows import Fp8Rows
from lamina.ops.matrix import PackedWeight, round_up
from lamina.ops.quantised import LAYOUTS, QuantisedMatrix
from lamina.ops.tape import Tape
from lamina.utils.memory import Prefaulter, large_buffer

ALIGNMENT = 256  # whole cache lines, and what cuBLAS likes best


@dataclass
class Loader:
    source: Source
    dtype: torch.dtype
    packed: bool  # for the native kernels
    formats: FormatChooser = field(default_factory=Formats)
    sharding: Sharding = field(default_factory=Sharding)
    only_layers: Sequence[int] | None = None  # Builds these, in this order, and keeps nothing outside them.
    card: Card | None = None
    in_layer: bool = False
    head_start: Prefaulter | None = None
    nbytes: int = 0  # of all that the model has asked for
    seconds: float = 0.0  # that loading took
    memory: Tensor = field(default_factory=lambda: torch.empty(0))  # that the matrices lie in
    used: set[str] = field(default_factory=set)
    matrices: list[PackedWeight] = field(default_factory=list)
    pending: list[tuple[PackedWeight, LazyTensor]] = field(default_factory=list)

    @property
    def pending_bytes(self) -> int:
        return sum(round_up(matrix.nbytes, ALIGNMENT) for matrix, _ in self.pending)

    def promise(self, rows: LazyTensor) -> PackedWeight:
        if rows.format == "fp8" and self.card and self.card.has_fp8 and not (rows.scales and rows.scales.inputs > 1):
            matrix: PackedWeight = Fp8Rows(rows.outputs, rows.inputs)
        elif rows.format in LAYOUTS:
            matrix = QuantisedMatrix(rows.outputs, rows.inputs, rows.format)
        else:
            dtype = getattr(torch, rows.format) if rows.format else self.dtype
            matrix = PackedWeight(rows.outputs, rows.inputs, dtype, self.packed)
        matrix.names = rows.names
        if self.count(matrix.nbytes):
            self.matrices.append(matrix)
            self.pending.append((matrix, rows))
        return matrix

    def count(self, nbytes: int) -> bool:
        """Adds a tensor to the model's size, unless it lies outside the layers wanted."""
        wanted = self.only_layers is None or self.in_layer
        self.nbytes += nbytes * wanted
        return wanted

    def load(self) -> None:
        """Reads and packs the matrices, block by block, into one buffer."""
        if not self.pending:
            return
        started, head_start, self.head_start = time.perf_counter(), self.head_start, None
        if self.card:
            self.memory = memory = torch.empty(self.pending_bytes, dtype=torch.uint8, device=self.card.device)
        else:
            self.memory = memory = (head_start.buffer if head_start else large_buffer)(self.pending_bytes)
        with Tape(native.choose_kernels(torch.get_num_threads())).running() if native.lib else nullcontext():
            for matrix, rows in self.pending:
                matrix.place(memory[: matrix.nbytes])
                memory = memory[round_up(matrix.nbytes, ALIGNMENT) :]
                _fill(matrix, rows)
        self.pending.clear()
        self.seconds += time.perf_counter() - started


def _fill(matrix: PackedWeight, rows: LazyTensor) -> None:
    for start, stop in matrix.blocks():
        block = rows.read(start, stop)
        if not isinstance(matrix, QuantisedMatrix | Fp8Rows):
            matrix.write(start, block)
            continue
        block, scales = block.float(), rows.scales.read(start, stop) if rows.scales else None
        if not block.sum().isfinite() or (scales is not None and not scales.sum().isfinite()):
            name = " or ".join(rows.names[:3])
            raise CheckpointError(
                f"{name} has weights that are not finite, which {matrix.format} cannot hold; repair it"
            )
        matrix.write(start, block, scales)
