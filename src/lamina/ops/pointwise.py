"""Small functions of single numbers, and joining."""

from collections.abc import Callable

import torch
from torch import Tensor

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.kv import describe_heads
from lamina.ops.kv_formats import FP8, to_codes
from lamina.ops.tape import Tape


@Op
def soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap


@soft_cap.kernel
def _(tape: Tape, x: Tensor, cap: float) -> Tensor:
    return _apply(tape, "soft_cap", x, tape.empty(*x.shape), amount=cap)


@Op
def round_to_fp8(x: Tensor, scale: float) -> Tensor:
    """The values that fp8 with this scale would hold. Large ones saturate."""
    return to_codes(x.float() / scale, FP8).float().mul(scale).to(x.dtype)


@round_to_fp8.kernel
def _(tape: Tape, x: Tensor, scale: float) -> Tensor:
    return _apply(tape, "round_to_fp8", x, tape.empty(*x.shape), amount=scale)


@Op
def grow_by_position(x: Tensor, positions: Tensor, rate: float, period: float) -> Tensor:  # x: [tokens, heads, dim]
    return x * (1 + rate * torch.log1p(torch.floor((positions + 1) / period))).to(x.dtype)[:, None, None]


@grow_by_position.kernel
def _(tape: Tape, x: Tensor, positions: Tensor, rate: float, period: float) -> Tensor:
    address = tape.address(positions, len(x), dtype=torch.int32)
    return _apply(tape, "grow_by_position", x, tape.empty(*x.shape), amount=rate, period=period, positions=address)


@Op
def concat(*parts: Tensor) -> Tensor:
    """Along the last dimension."""
    return torch.cat(parts, dim=-1)


@concat.kernel
def _(tape: Tape, *parts: Tensor) -> Tensor:
    out = tape.empty(*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    for part, place in zip(parts, out.split([part.shape[-1] for part in parts], dim=-1), strict=True):
        _apply(tape, "copy", part, place)
    return out


@Op
def tap(x: Tensor, observer: Callable[[Tensor], object]) -> Tensor:
    """Shows the live tokens to Python at every step, recorded or not."""
    observer(x)
    return x


def _apply(tape: Tape, function: str, x: Tensor, out: Tensor, **fields: float) -> Tensor:
    native.check(x.shape == out.shape and x.dim() in (2, 3), "[tokens, dim] or [tokens, heads, dim]")
    source, target = (x, out) if x.dim() == 3 else (x[:, None], out[:, None])
    entry = native.lib.Pointwise(
        x=describe_heads(tape, source, *source.shape),
        tokens=len(x),
        function=native.lib.Function[function],
        out=out.data_ptr(),
        out_stride=target.stride(0) // target.shape[1],
        **fields,
    )
    tape.add(entry)
    return out
