"""Rows picked by index."""

from torch import Tensor

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.matrix import PackedWeight
from lamina.ops.tape import Tape


@Op
def embedding(ids: Tensor, table: PackedWeight, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
    y = table.gather(ids) * scale
    return y if residual is None else y + residual


@embedding.kernel
def _(
    tape: Tape, ids: Tensor, table: PackedWeight, scale: float = 1.0, residual: Tensor | None = None
) -> Tensor | None:
    if not table.packed:
        return None
    tokens = len(ids)
    out = tape.empty(tokens, table.inputs)
    entry = native.lib.Embedding(
        ids=tape.indices(ids, tokens, table.outputs),
        tokens=tokens,
        weight=tape.described(table),
        scale=scale,
        residual=tape.address(residual, tokens, table.inputs),
        out=out.data_ptr(),
    )
    tape.add(entry)
    return out


@Op
def select(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices]


@select.kernel
def _(tape: Tape, x: Tensor, indices: Tensor) -> Tensor:
    tokens = len(indices)
    native.check(x.element_size() == 4, "32-bit numbers")
    out = tape.empty(tokens, *x.shape[1:], dtype=x.dtype)
    entry = native.lib.Select(
        x=tape.address(x, *x.shape, dtype=x.dtype),
        indices=tape.indices(indices, tokens, len(x)),
        tokens=tokens,
        width=x.shape[1:].numel(),
        out=out.data_ptr(),
    )
    tape.add(entry)
    return out
