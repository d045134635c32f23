"""The kernels that pass over their input once: norms, pointwise functions and copies."""

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.kernels.structs import heads_struct
from lamina.backends.cpu.tape import KERNELS, Tape


@KERNELS.register(ops.norm)
def norm(
    tape: Tape,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    subtract_mean: bool,
    residual: Tensor | None = None,
) -> Tensor:
    native.check(x.dim() >= 2, "a token dimension")
    width = x.shape[-1]
    is_by_head = weight is not None and weight.dim() > 1
    out = tape.empty(*x.shape)
    call = native.lib.Norm(
        x=tape.address(x, *x.shape, strided=1),
        tokens=len(x),
        x_stride=x.stride(0),
        heads=x.shape[1:-1].numel(),
        width=width,
        subtract_mean=subtract_mean,
        eps=eps,
        weight=tape.address(weight, *x.shape[1:]) if is_by_head else tape.address(weight, width),
        weight_stride=width if is_by_head else 0,
        bias=tape.address(bias, width),
        residual=tape.address(residual, *x.shape),
        out=out.data_ptr(),
    )
    tape.add(call)
    return out


@KERNELS.register(ops.gate)
def gate(tape: Tape, x: Tensor, gates: Tensor, activation: str, residual: Tensor | None = None) -> Tensor:
    out = tape.empty(*x.shape)
    x = _with_heads(x)
    call = native.lib.Gate(
        x=heads_struct(tape, x, *x.shape),
        gate=heads_struct(tape, _with_heads(gates), len(x), x.shape[1], 1 if gates.shape[-1] == 1 else x.shape[2]),
        tokens=len(x),
        activation=native.lib.Activation[activation],
        residual=tape.address(residual, *out.shape),
        out=out.data_ptr(),
    )
    tape.add(call)
    return out


@KERNELS.register(ops.scale)
def scale(tape: Tape, x: Tensor, factor: float) -> Tensor:
    return _pointwise(tape, "scale", x, tape.empty(*x.shape), amount=factor)


@KERNELS.register(ops.soft_cap)
def soft_cap(tape: Tape, x: Tensor, cap: float) -> Tensor:
    return _pointwise(tape, "soft_cap", x, tape.empty(*x.shape), amount=cap)


@KERNELS.register(ops.fake_quantize_fp8)
def fake_quantize_fp8(tape: Tape, x: Tensor, scale: float) -> Tensor:
    return _pointwise(tape, "fake_quantize_fp8", x, tape.empty(*x.shape), amount=scale)


@KERNELS.register(ops.scale_by_position)
def scale_by_position(tape: Tape, q: Tensor, positions: Tensor, scale: float, period: float) -> Tensor:
    address = tape.address(positions, len(q), dtype=torch.int32)
    return _pointwise(
        tape, "scale_by_position", q, tape.empty(*q.shape), amount=scale, period=period, positions=address
    )


@KERNELS.register(ops.concat)
def concat(tape: Tape, *parts: Tensor) -> Tensor:
    widths = [part.shape[-1] for part in parts]
    out = tape.empty(*parts[0].shape[:-1], sum(widths))
    for part, place in zip(parts, out.split(widths, dim=-1), strict=True):
        _pointwise(tape, "copy", part, place)
    return out


@KERNELS.register(ops.select)
def select(tape: Tape, x: Tensor, indices: Tensor) -> Tensor:
    native.check(x.element_size() == 4, "32-bit numbers")
    tokens = len(indices)
    out = tape.empty(tokens, *x.shape[1:], dtype=x.dtype)
    call = native.lib.Select(
        x=tape.address(x, *x.shape, dtype=x.dtype),
        indices=tape.index_address(indices, tokens, len(x)),
        tokens=tokens,
        width=x.shape[1:].numel(),
        out=out.data_ptr(),
    )
    tape.add(call)
    return out


def _with_heads(x: Tensor) -> Tensor:
    native.check(x.dim() in (2, 3), "[tokens, dim] or [tokens, heads, dim]")
    return x if x.dim() == 3 else x[:, None]


def _pointwise(tape: Tape, function: str, x: Tensor, out: Tensor, **arguments: float) -> Tensor:
    native.check(x.shape == out.shape, "an output like its input")
    source = _with_heads(x)
    target = _with_heads(out)
    call = native.lib.Pointwise(
        x=heads_struct(tape, source, *source.shape),
        tokens=len(x),
        function=native.lib.Function[function],
        out=out.data_ptr(),
        out_stride=target.stride(0) // target.shape[1],
        **arguments,
    )
    tape.add(call)
    return out
