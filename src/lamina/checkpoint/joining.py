"""Joins matrices that have not been read yet, in the narrowest layout that holds them all."""

import bisect
import itertools
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from lamina.checkpoint.column_order import PADDING
from lamina.checkpoint.lazy import LazyTensor
from lamina.quant import QuantizedTensor, Unquantized
from lamina.quant.grouped import common_scheme


def concat_rows(*parts: LazyTensor) -> LazyTensor:
    """One below another, so that one matmul does the work of several."""
    if len(parts) == 1:
        return parts[0]
    alike, order = _in_one_layout(parts)
    starts = [0, *itertools.accumulate(part.rows for part in parts)]

    def read(start: int, stop: int) -> QuantizedTensor:
        touched = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        blocks = [alike[i].read(max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i]) for i in touched]
        return blocks[0] if len(blocks) == 1 else QuantizedTensor.combine_rows(blocks)

    scheme = alike[0].scheme
    distinct = dict.fromkeys(parts)
    return LazyTensor(
        starts[-1],
        parts[0].columns,
        scheme,
        read,
        names=tuple(dict.fromkeys(name for part in distinct for name in part.names)),
        column_order=order,
        parts=parts,
        is_widened=any(part.is_widened or part.scheme.name != scheme.name for part in distinct),
        float_dtype=parts[0].float_dtype,
    )


def _in_one_layout(parts: Sequence[LazyTensor]) -> tuple[Sequence[LazyTensor], Tensor | None]:
    """The parts in one scheme and with as many stored columns each, and the `column_order` of them all."""
    if all(map(parts[0].can_join, set(parts))):
        return parts, parts[0].order
    schemes = [part.scheme for part in parts]
    has_order = any(part.order is not None for part in parts)
    common = common_scheme(schemes)
    if common is None or (has_order and len({part.rows for part in parts}) > 1):
        dtypes = [scheme.dtype for scheme in schemes if isinstance(scheme, Unquantized)] or [parts[0].float_dtype]
        floats = Unquantized(dtype=reduce(torch.promote_types, dtypes))
        return [part.to(floats) for part in parts], None
    alike = [part.in_scheme(common) for part in parts]
    if not has_order:
        return alike, None
    orders = [torch.arange(part.columns) if part.order is None else part.order[0] for part in alike]
    order = pad_sequence(orders, batch_first=True, padding_value=PADDING)
    return [_padded(part, order.shape[1]) for part in alike], order


def _padded(part: LazyTensor, columns: int) -> LazyTensor:
    def read(start: int, stop: int) -> QuantizedTensor:
        components = part.read(start, stop).components
        for name, (length, _) in part.scheme.row_layout(columns).items():
            components[name] = pad(components[name], (0, length - components[name].shape[1]))
        return QuantizedTensor(part.scheme, columns, **components)

    return LazyTensor(part.rows, columns, part.scheme, read)
