"""Matrices that have not been read yet, and how to slice and join them. Only a block of rows is ever in memory."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from lamina import ops
from lamina.errors import CheckpointError
from lamina.ops.weight import BLOCK_ELEMENTS, ReadRows
from lamina.quant import FLOAT32, QuantizedTensor, Scheme, Unquantized

ReadFloats = Callable[[int, int], Tensor]  # rows [start, stop)


@dataclass(frozen=True)
class LazyTensor:
    """Rows in the checkpoint's own scheme, and the scheme to convert them to.

    The conversion comes last, so that a rank's shard is quantized in groups of its own columns.
    """

    rows: int
    columns: int
    stored: Scheme
    read_stored: ReadRows
    target: Scheme  # Codes of the same kind are kept as they are, whatever their group size.
    read_scale: ReadFloats | None = None  # [rows, 1]: the scale that the conversion must use
    names: tuple[str, ...] = ()  # of the checkpoint's modules that it comes from
    lost_quantization: bool = False  # Parts of different schemes were joined, as floats.

    @classmethod
    def of_floats(
        cls, rows: int, columns: int, dtype: torch.dtype, read: ReadFloats, names: tuple[str, ...] = ()
    ) -> "LazyTensor":
        scheme = Unquantized(dtype=dtype)
        return cls(rows, columns, scheme, lambda start, stop: scheme.quantize(read(start, stop)), scheme, names=names)

    @classmethod
    def of(cls, tensor: Tensor, names: tuple[str, ...] = ()) -> "LazyTensor":
        rows, columns = tensor.shape
        return cls.of_floats(rows, columns, tensor.dtype, lambda start, stop: tensor[start:stop], names)

    @property
    def scheme(self) -> Scheme:
        """The scheme of the rows that `read` returns."""
        return self.stored if self.stored.name == self.target.name else self.target

    def read(self, start: int, stop: int) -> QuantizedTensor:
        if self.scheme is self.stored:
            return self.read_stored(start, stop)
        x = self.read_floats(start, stop)
        if isinstance(self.target, Unquantized):
            return self.target.quantize(x)
        x = x.float().contiguous()
        scale = self.read_scale(start, stop) if self.read_scale else None
        if not x.sum().isfinite() or (scale is not None and not scale.sum().isfinite()):
            raise not_finite(self.names, self.target)
        if scale is not None:
            scale = torch.where(scale == 0, 1, scale.float()).contiguous()  # A tensor of zeros has an amax of 0.
        return ops.quantize(x, self.target, scale)

    def read_floats(self, start: int = 0, stop: int | None = None) -> Tensor:
        """The values that the checkpoint means, before any conversion."""
        return self.read_stored(start, self.rows if stop is None else stop).dequantize()

    def float_blocks(self) -> Iterator[Tensor]:
        size = max(1, BLOCK_ELEMENTS // self.columns)
        for start in range(0, self.rows, size):
            yield self.read_floats(start, min(start + size, self.rows))

    def amax(self) -> Tensor:
        extremes = [extreme.abs() for block in self.float_blocks() for extreme in block.aminmax()]
        return torch.stack(extremes).max().float()

    def to(self, target: Scheme, read_scale: ReadFloats | None = None) -> "LazyTensor":
        return replace(self, target=target, read_scale=read_scale)

    def dequantized(self) -> "LazyTensor":
        """As if the checkpoint held floats. They are quantized anew for the same target."""
        if isinstance(self.stored, Unquantized):
            return self
        floats = LazyTensor.of_floats(self.rows, self.columns, torch.float32, self.read_floats, self.names)
        return floats.to(self.target, self.read_scale)

    def slice_rows(self, kept: range, size: int = 1) -> "LazyTensor":
        """Some adjacent blocks of `size` rows, such as a rank's heads."""
        first = kept.start * size
        read_scale = self.read_scale
        return replace(
            self,
            rows=len(kept) * size,
            read_stored=lambda start, stop: self.read_stored(first + start, first + stop),
            read_scale=(lambda start, stop: read_scale(first + start, first + stop)) if read_scale else None,
        )

    def split_rows(self, count: int) -> list["LazyTensor"]:
        """Into `count` equal parts."""
        return [self.slice_rows(range(index, index + 1), self.rows // count) for index in range(count)]

    def slice_columns(self, kept: range) -> "LazyTensor":
        if len(kept) == self.columns:
            return self
        splits_a_group = kept.start % (self.stored.group_size or self.stored.codes_per_element) != 0
        source = self.dequantized() if splits_a_group else self
        return replace(
            source,
            columns=len(kept),
            read_stored=lambda start, stop: source.read_stored(start, stop).slice_columns(kept),
        )

    def transposed(self) -> "LazyTensor":
        """For a small matrix. Scales by row or group no longer apply, but a global one does."""
        read_scale = self.read_scale
        floats = LazyTensor.of_floats(
            self.columns, self.rows, torch.float32, lambda start, stop: self.read_floats().T[start:stop], self.names
        )
        if read_scale and self.target.global_scale_range:
            return floats.to(self.target, per_tensor_scale(lambda: read_scale(0, 1)))
        return floats.to(self.target)


def concat_rows(*parts: LazyTensor) -> LazyTensor:
    """One below another, so that one matmul does the work of several."""
    if len(parts) == 1:
        return parts[0]
    lost_quantization = len({part.scheme.name for part in parts}) > 1
    alike = _in_one_scheme(parts)
    starts = [0, *itertools.accumulate(part.rows for part in parts)]

    def read(start: int, stop: int) -> QuantizedTensor:
        touched = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        blocks = [alike[i].read(max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i]) for i in touched]
        return blocks[0] if len(blocks) == 1 else QuantizedTensor.combine_rows(blocks)

    scheme = alike[0].scheme
    names = tuple(dict.fromkeys(name for part in parts for name in part.names))
    lost_quantization = lost_quantization or any(part.lost_quantization for part in parts)
    return LazyTensor(
        starts[-1], parts[0].columns, scheme, read, scheme, names=names, lost_quantization=lost_quantization
    )


def _in_one_scheme(parts: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
    schemes = [part.scheme for part in parts]
    if len(set(schemes)) == 1:
        return parts
    if len({scheme.name for scheme in schemes}) == 1:  # Only their group sizes differ.
        group_size = math.gcd(*(scheme.group_size or 0 for scheme in schemes)) or None
        return [_in_smaller_groups(part, replace(schemes[0], group_size=group_size)) for part in parts]
    floats = next((scheme for scheme in schemes if isinstance(scheme, Unquantized)), FLOAT32)
    return [part.to(floats) for part in parts]


def _in_smaller_groups(part: LazyTensor, scheme: Scheme) -> LazyTensor:
    """The same codes, with each scale and zero point repeated for the groups that its own splits into."""
    group_starts = torch.arange(0, part.columns, scheme.group_size or part.columns)
    own_groups = group_starts // (part.scheme.group_size or part.columns)

    def read(start: int, stop: int) -> QuantizedTensor:
        components = part.read(start, stop).components
        for name in components.keys() & {"scales", "zeros"}:
            components[name] = components[name][:, own_groups]
        return QuantizedTensor(scheme, part.columns, **components)

    return LazyTensor(part.rows, part.columns, scheme, read, scheme)


def per_tensor_scale(find: Callable[[], Tensor]) -> ReadFloats:
    """One scale for every row. `find` runs once, and only when the rows are read."""
    found = cache(find)
    return lambda start, stop: found().expand(stop - start, 1)


def not_finite(names: Sequence[str], scheme: Scheme) -> CheckpointError:
    name = " or ".join(names[:3])
    return CheckpointError(f"{name} has weights that are not finite, which {scheme.name} cannot hold; repair it")
