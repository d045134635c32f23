"""What follows a product's sums: scales, a bias, an activation and a residual.

The product's own kernel does that if it has the whole sum. After split-K or cuBLAS, it takes a kernel of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher, constants
from lamina.backends.triton.kernels.numerics import activate, clamp
from lamina.utils.numbers import ceil_div, next_power_of_two

BLOCK = 1024


class Epilogue(NamedTuple):
    """`residual` and `out` are contiguous [tokens, WIDTH]."""

    out: tl.tensor
    bias: tl.tensor | None
    residual: tl.tensor | None
    ACTIVATION: tl.constexpr
    GATED: tl.constexpr  # The sums are twice as wide: gates, and then ups.
    LIMIT: tl.constexpr
    UP_OFFSET: tl.constexpr
    WIDTH: tl.constexpr


def describe_epilogue(
    out: Tensor, bias: Tensor | None = None, activation: str | ops.Gating = "identity", residual: Tensor | None = None
) -> Epilogue:
    if isinstance(activation, ops.Gating):
        function = constants(
            ACTIVATION=activation.activation, GATED=True, LIMIT=activation.limit or None, UP_OFFSET=activation.up_offset
        )
    else:
        function = constants(ACTIVATION=activation, GATED=False, LIMIT=None, UP_OFFSET=0.0)
    if residual is not None:
        residual = residual.contiguous()
    return Epilogue(out, bias, residual, **function, **constants(WIDTH=out.shape[-1]))


class Sums(NamedTuple):
    """A product in parts, [tokens, SPLITS, ROW_STRIDE]. In fp8 it still lacks its operands' scales."""

    data: tl.tensor
    token_scales: tl.tensor | None
    feature_scales: tl.tensor | None
    SPLITS: tl.constexpr
    ROW_STRIDE: tl.constexpr


def describe_sums(data: Tensor, token_scales: Tensor | None = None, feature_scales: Tensor | None = None) -> Sums:
    splits = data.shape[1] if data.dim() == 3 else 1
    return Sums(data.contiguous(), token_scales, feature_scales, **constants(SPLITS=splits, ROW_STRIDE=data.shape[-1]))


@triton.jit
def _total(sums: Sums, bias: tl.tensor, token: tl.tensor, features: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointers = sums.data + token * sums.SPLITS * sums.ROW_STRIDE + features
    y = tl.load(pointers, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, sums.SPLITS):
        y += tl.load(pointers + split * sums.ROW_STRIDE, mask, 0.0)
    if sums.token_scales is not None:
        y *= tl.load(sums.token_scales + token) * tl.load(sums.feature_scales + features, mask, 0.0)
    if bias is not None:
        y += tl.load(bias + features, mask, 0.0)
    return y


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, epilogue: Epilogue) -> tl.tensor:
    if epilogue.LIMIT is not None:
        gate = tl.where(gate > epilogue.LIMIT, epilogue.LIMIT, gate)
        up = clamp(up, -epilogue.LIMIT, epilogue.LIMIT)
    if epilogue.UP_OFFSET != 0:
        up += epilogue.UP_OFFSET
    return activate(gate, epilogue.ACTIVATION) * up


@triton.jit
def store_result(epilogue: Epilogue, y: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Adds the residual. Returns what it has stored, in that dtype."""
    if epilogue.residual is not None:
        y += tl.load(epilogue.residual + offsets, mask, 0.0).to(tl.float32)
    y = y.to(epilogue.out.dtype.element_ty)
    tl.store(epilogue.out + offsets, y, mask)
    return y


@triton.jit
def finish(sums: Sums, epilogue: Epilogue, token: tl.tensor, features: tl.tensor) -> tl.tensor:
    """Stores and returns these features of one token."""
    token = token.to(tl.int64)
    mask = features < epilogue.WIDTH
    y = _total(sums, epilogue.bias, token, features, mask)
    if epilogue.GATED:
        up = _total(sums, epilogue.bias, token, features + epilogue.WIDTH, mask)
        y = apply_gate(y, up, epilogue)
    else:
        y = activate(y, epilogue.ACTIVATION)
    return store_result(epilogue, y, token * epilogue.WIDTH + features, mask)


@triton.jit
def epilogue_kernel(sums: Sums, epilogue: Epilogue, BLOCK: tl.constexpr) -> None:
    finish(sums, epilogue, tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))


@dataclass
class Unfinished:
    sums: Sums
    epilogue: Epilogue

    @property
    def out(self) -> Tensor:
        return self.epilogue.out

    def launch(self, dispatcher: TritonDispatcher) -> None:
        width = self.out.shape[-1]
        block = min(BLOCK, next_power_of_two(width))
        grid = (self.out.numel() // width, ceil_div(width, block))
        dispatcher.launch(epilogue_kernel, grid, self.sums, self.epilogue, BLOCK=block)


def run_epilogue(dispatcher: TritonDispatcher, sums: Sums, epilogue: Epilogue) -> Tensor:
    """One that adds to the residual stream is left to the norm that usually comes next."""
    unfinished = Unfinished(sums, epilogue)
    if epilogue.residual is None:
        unfinished.launch(dispatcher)
    else:
        dispatcher.defer(unfinished)
    return epilogue.out


def _as_sums(x: Tensor) -> Sums:
    """A row for each head, if it has those: a middle dimension would be taken for parts to add up."""
    return describe_sums(x.flatten(0, -2))


@KERNELS.register(ops.activate)
def activate_op(dispatcher: TritonDispatcher, x: Tensor, activation: str) -> Tensor:
    return run_epilogue(dispatcher, _as_sums(x), describe_epilogue(dispatcher.empty(x, *x.shape), None, activation))


@KERNELS.register(ops.gated_activation)
def gated_activation(dispatcher: TritonDispatcher, gate_up: Tensor, gating: ops.Gating) -> Tensor:
    out = dispatcher.empty(gate_up, *gate_up.shape[:-1], gating.width)
    return run_epilogue(dispatcher, _as_sums(gate_up), describe_epilogue(out, None, gating))


@KERNELS.register(ops.add)
def add(dispatcher: TritonDispatcher, x: Tensor, residual: Tensor) -> Tensor:
    out = dispatcher.empty(x, *x.shape, dtype=dispatcher.result_dtype(residual))
    return run_epilogue(dispatcher, _as_sums(x), describe_epilogue(out, residual=residual))
