"""Matrices that have not been read yet, and how to slice them. Only a block of rows is ever in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from lamina import ops
from lamina.checkpoint.column_order import MIN_RUN, Regrouping
from lamina.errors import CheckpointError
from lamina.ops.weight import BLOCK_ELEMENTS, ReadRows, places_of
from lamina.quant import Grouped, QuantizedTensor, Scheme, Unquantized
from lamina.quant.base import SUPER_GROUP_SIZE
from lamina.quant.grouped import widen
from lamina.utils.records import changed

ReadFloats = Callable[[int, int], Tensor]  # rows [start, stop)
NAN_SCALES = {"e4m3": 0x7F, "e8m0": 0xFF}  # the bits that are all set in NaN


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Rows in the checkpoint's own scheme, and the scheme to convert them to.

    The conversion comes last, so that a rank's shard is quantized in groups of its own columns.
    """

    rows: int
    columns: int
    stored: Scheme
    read_stored: ReadRows
    target: Scheme | None = None  # None keeps the codes, and so does a scheme with the same name as theirs.
    read_scale: ReadFloats | None = None  # [rows, 1]: the scale that the conversion must use
    names: tuple[str, ...] = ()  # of the checkpoint's modules that it comes from
    # [n, stored columns]: which column each stored one is, in each n-th of the rows. See `column_order`.
    column_order: Tensor | None = None
    parts: tuple["LazyTensor", ...] = ()  # that it was joined from
    is_widened: bool = False  # Its codes could not be joined or cut as they were.
    float_dtype: torch.dtype = torch.float32  # for codes that can be kept in no scheme
    draw: Callable[[Scheme], "LazyTensor | None"] | None = None  # for a random one: other random ones, as codes

    @classmethod
    def of_floats(
        cls, rows: int, columns: int, dtype: torch.dtype, read: ReadFloats, names: tuple[str, ...] = ()
    ) -> "LazyTensor":
        scheme = Unquantized(dtype=dtype)
        return cls(rows, columns, scheme, lambda start, stop: scheme.quantize(read(start, stop)), names=names)

    @classmethod
    def of(cls, tensor: Tensor, names: tuple[str, ...] = ()) -> "LazyTensor":
        rows, columns = tensor.shape
        return cls.of_floats(rows, columns, tensor.dtype, lambda start, stop: tensor[start:stop], names)

    @property
    def scheme(self) -> Scheme:
        """The scheme of the rows that `read` returns."""
        return self.stored if self.target is None or self.stored.name == self.target.name else self.target

    @property
    def order(self) -> Tensor | None:
        """The order of the columns that `read` returns."""
        return self.column_order if self.scheme is self.stored else None

    def read(self, start: int, stop: int) -> QuantizedTensor:
        scheme = self.scheme
        if scheme is self.stored:
            return self.read_stored(start, stop)
        x = self.read_floats(start, stop)
        if isinstance(scheme, Unquantized):
            return scheme.quantize(x)
        x = x.float().contiguous()
        scale = self.read_scale(start, stop) if self.read_scale else None
        if not x.sum().isfinite() or (scale is not None and not scale.sum().isfinite()):
            raise not_finite(self.names, scheme)
        if scale is not None:
            scale = torch.where(scale == 0, 1, scale.float()).contiguous()  # A tensor of zeros has an amax of 0.
        return ops.quantize(x, scheme, scale)

    def read_floats(self, start: int = 0, stop: int | None = None) -> Tensor:
        """The values that the checkpoint means, before any conversion."""
        stop = self.rows if stop is None else stop
        values = self.read_stored(start, stop).dequantize()
        if self.column_order is None:
            return values
        runs, run_of_row = (torch.arange(start, stop) * len(self.column_order) // self.rows).unique(return_inverse=True)
        return values.gather(1, places_of(self.column_order[runs], self.columns)[run_of_row])

    def float_blocks(self) -> Iterator[Tensor]:
        size = max(1, BLOCK_ELEMENTS // self.columns)
        for start in range(0, self.rows, size):
            yield self.read_floats(start, min(start + size, self.rows))

    def amax(self) -> Tensor:
        extremes = [extreme.abs() for block in self.float_blocks() for extreme in block.aminmax()]
        return torch.stack(extremes).max().float()

    def to(self, target: Scheme | None, read_scale: ReadFloats | None = None) -> "LazyTensor":
        return changed(self, target=target, read_scale=read_scale)

    def dequantized(self) -> "LazyTensor":
        """As if the checkpoint held floats. They are quantized anew only if there is a target."""
        if isinstance(self.stored, Unquantized):
            return self
        floats = LazyTensor.of_floats(self.rows, self.columns, torch.float32, self.read_floats, self.names)
        if self.target:
            return floats.to(self.target, self.read_scale)
        return replace(floats.to(Unquantized(dtype=self.float_dtype)), is_widened=True)

    def in_scheme(self, scheme: Scheme) -> "LazyTensor":
        """What `read` returns, without loss, in a scheme that `widen` can convert to."""
        if scheme == self.scheme:
            return self
        read = self.read
        return replace(
            self,
            stored=scheme,
            read_stored=lambda start, stop: widen(read(start, stop), scheme),
            target=None,
            column_order=self.order,
        )

    def in_activation_order(self, group_of_column: Tensor) -> "LazyTensor":
        """For stored rows whose scales belong to these columns, and not to adjacent ones."""
        assert isinstance(self.stored, Grouped)
        return self._regrouped(Regrouping.of(self.stored, group_of_column))

    def _regrouped(self, regrouping: Regrouping, places: Tensor | None = None) -> "LazyTensor":
        return replace(
            self,
            stored=regrouping.scheme,
            read_stored=lambda start, stop: regrouping.apply(self.read_stored(start, stop), places),
            column_order=regrouping.order[None],
        )

    def slice_rows(self, kept: range, size: int = 1) -> "LazyTensor":
        """Some adjacent blocks of `size` rows, such as a rank's heads."""
        if len(kept) * size == self.rows and not self.parts:
            return self
        first = kept.start * size
        read_scale = self.read_scale
        return changed(
            self,
            rows=len(kept) * size,
            parts=(),
            read_stored=lambda start, stop: self.read_stored(first + start, first + stop),
            read_scale=(lambda start, stop: read_scale(first + start, first + stop)) if read_scale else None,
        )

    def split_rows(self, count: int) -> list["LazyTensor"]:
        """Into `count` equal parts."""
        return [self.slice_rows(range(index, index + 1), self.rows // count) for index in range(count)]

    def alternate_rows(self, first: int) -> "LazyTensor":
        """The even rows, or from 1 the odd ones."""
        read_scale = self.read_scale

        def read(start: int, stop: int) -> QuantizedTensor:
            return self.read_stored(2 * start, 2 * stop).map_rows(lambda part: part[first::2])

        return replace(
            self,
            rows=self.rows // 2,
            parts=(),
            read_stored=read,
            read_scale=(lambda start, stop: read_scale(2 * start, 2 * stop)[first::2]) if read_scale else None,
        )

    def slice_columns(self, kept: range) -> "LazyTensor":
        if len(kept) == self.columns:
            return self
        if self.column_order is not None:
            assert isinstance(self.stored, Grouped)
            if self.stored.has_super_scales:  # They belong to runs of groups, which a rank's columns are not.
                floats = self.to(None).in_scheme(self.stored.with_float_scales())
                return floats.to(self.target, self.read_scale).slice_columns(kept)
            assert self.stored.group_size
            places = places_of(self.column_order[0], self.columns)[kept.start : kept.stop]
            regrouping = Regrouping.of(self.stored, places // self.stored.group_size)
            return replace(self._regrouped(regrouping, places), columns=len(kept))
        source = self._with_group_edge_at(kept.start)
        return replace(
            source,
            columns=len(kept),
            read_stored=lambda start, stop: source.read_stored(start, stop).slice_columns(kept),
        )

    def _with_group_edge_at(self, column: int) -> "LazyTensor":
        scheme = self.stored
        if isinstance(scheme, Grouped):
            if scheme.has_super_scales and column % SUPER_GROUP_SIZE:
                scheme = scheme.with_float_scales()
            if scheme.group_size and (smaller := math.gcd(scheme.group_size, column)) % MIN_RUN == 0:
                scheme = replace(scheme, group_size=smaller)
        if column % (scheme.group_size or scheme.codes_per_element):
            return self.dequantized()
        return self.to(None).in_scheme(scheme).to(self.target, self.read_scale)

    def transposed(self) -> "LazyTensor":
        """For a small matrix. Scales by row or group no longer apply, but a global one does."""
        read_scale = self.read_scale
        target = self.target or Unquantized(dtype=self.float_dtype)
        floats = LazyTensor.of_floats(
            self.columns, self.rows, torch.float32, lambda start, stop: self.read_floats().T[start:stop], self.names
        )
        if read_scale and target.global_scale_range:
            return floats.to(target, per_tensor_scale(lambda: read_scale(0, 1)))
        return floats.to(target)

    def can_join(self, other: "LazyTensor") -> bool:
        """Whether the two can be one matrix with their codes as they are."""
        if self.order is None or other.order is None:
            return self.scheme == other.scheme and self.order is other.order
        return self.scheme == other.scheme and torch.equal(self.order, other.order)


def per_tensor_scale(find: Callable[[], Tensor]) -> ReadFloats:
    """One scale for every row. `find` runs once, and only when the rows are read."""
    found = cache(find)
    return lambda start, stop: found().expand(stop - start, 1)


def checked(read: ReadRows, names: Sequence[str]) -> ReadRows:
    """Refuses stored rows whose scales are not finite."""

    def read_checked(start: int, stop: int) -> QuantizedTensor:
        rows = read(start, stop)
        nan_scale = NAN_SCALES.get(getattr(rows.scheme, "scale_format", ""))
        has_nan = nan_scale and rows.scales is not None and (rows.scales & nan_scale).max() == nan_scale
        floats = (part for part in rows.components.values() if part.is_floating_point())
        if has_nan or not all(math.isfinite(part.sum(dtype=torch.float32)) for part in floats):
            raise not_finite(names, rows.scheme)
        return rows

    return read_checked


def not_finite(names: Sequence[str], scheme: Scheme) -> CheckpointError:
    name = " or ".join(names[:3])
    return CheckpointError(f"{name} has weights that are not finite, which {scheme.name} cannot hold; repair it")
