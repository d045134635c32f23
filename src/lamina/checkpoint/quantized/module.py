"""The tensors that together hold one quantized matrix, each checked against the matrix's shape."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor, ReadFloats, checked
from lamina.checkpoint.quantized.config import QuantizationConfig
from lamina.checkpoint.source import MatrixView, StoredTensor
from lamina.errors import CheckpointError
from lamina.ops.weight import ReadRows
from lamina.quant import Scheme
from lamina.utils.numbers import ceil_div

FLOAT_SCALES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Scales:
    group_size: int | None  # None is a whole row
    dtype: torch.dtype
    read: ReadFloats  # [rows, groups]


@dataclass(frozen=True)
class StoredModule:
    """Its methods take the last part of a tensor's name, such as "weight_scale"."""

    weight_name: str  # that it would have unquantized
    view: MatrixView
    tensors: Mapping[str, StoredTensor]
    config: QuantizationConfig
    mismatch: Callable[[str], CheckpointError]

    def full_name(self, part: str) -> str:
        if self.weight_name.endswith(".weight"):
            return self.weight_name.removesuffix("weight") + part
        # A stack of experts is a parameter and not a module. Makers differ in how they name its scales.
        short = self.weight_name + part.removeprefix("weight")
        return short if short in self.tensors else f"{self.weight_name}_{part}"

    def has(self, part: str) -> bool:
        return self.full_name(part) in self.tensors

    def first_present(self, *parts: str) -> str:
        return next(filter(self.has, parts), parts[0])

    def shape_of(self, part: str) -> tuple[int, ...]:
        return self._stored(part).shape

    def dtype_of(self, part: str) -> torch.dtype:
        return self._stored(part).dtype

    def open(self, part: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype]) -> StoredTensor:
        stored = self._stored(part)
        if stored.shape != shape or stored.dtype not in dtypes:
            raise self.misfit(part)
        return stored

    def rows(self, part: str, length: int, *dtypes: torch.dtype) -> ReadFloats:
        """For a tensor that is laid out as the matrix is, with `length` elements for each row."""
        view = replace(self.view, columns=length)
        stored = self.open(part, view.stored_shape, dtypes)
        return lambda start, stop: view.read(stored, start, stop)

    def scales(self, part: str, dtypes: Collection[torch.dtype] = FLOAT_SCALES) -> Scales:
        """One for the tensor, for each row, or for each block of a size that the config names."""
        stored = self._stored(part)
        view = self.view
        matrices = view.stack[1] if view.stack else 1
        for height, width in [(view.rows, view.columns), (1, view.columns), *self.config.blocks, (view.rows, 1)]:
            grid = replace(view, rows=ceil_div(view.rows, height), columns=ceil_div(view.columns, width))
            is_flat = grid.columns == 1 and len(stored.shape) < len(view.stored_shape)
            counts = (matrices * grid.rows, 1) if grid.rows == 1 else (matrices * grid.rows,)
            fits = math.prod(stored.shape) in counts if is_flat else stored.shape == grid.stored_shape
            if fits and stored.dtype in dtypes:
                return Scales(width if grid.columns > 1 else None, stored.dtype, _by_row(stored, grid, height))
        raise self.misfit(part)

    def lazy(self, scheme: Scheme, read: ReadRows) -> LazyTensor:
        names = (self.weight_name.removesuffix(".weight"),)
        return LazyTensor(self.view.rows, self.view.columns, scheme, checked(read, names), names=names)

    def misfit(self, part: str) -> CheckpointError:
        stored = self._stored(part)
        kind = str(stored.dtype).removeprefix("torch.")
        return self.mismatch(
            f"has {self.full_name(part)} as {kind} {list(stored.shape)}, "
            f"which does not fit a matrix of {list(self.view.stored_shape)} in the format that its config names"
        )

    def _stored(self, part: str) -> StoredTensor:
        if not self.has(part):
            raise self.mismatch(f"lacks the tensor {self.weight_name if part == 'weight' else self.full_name(part)}")
        return self.tensors[self.full_name(part)]


def _by_row(stored: StoredTensor, grid: MatrixView, height: int) -> ReadFloats:
    def whole(index: Any) -> Tensor:
        values = stored.read(...)
        return (values.expand(grid.stored_shape) if values.numel() == 1 else values.reshape(grid.stored_shape))[index]

    shaped = stored if stored.shape == grid.stored_shape else replace(stored, read=whole)

    def read(start: int, stop: int) -> Tensor:
        first = start // height
        values = grid.read(shaped, first, ceil_div(stop, height))
        return values if height == 1 else values[torch.arange(start, stop) // height - first]

    return read
