"""Functions of single elements, which keep their input's dtype; and the ops that only move data."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher
from lamina.backends.triton.kernels.epilogue import Epilogue, describe_epilogue, store_result
from lamina.backends.triton.kernels.layout import Strided, row_starts, strided
from lamina.backends.triton.kernels.numerics import activate, decode_fp8, encode_fp8, tanh
from lamina.distributed.group import ProcessGroup
from lamina.utils.numbers import ceil_div, next_power_of_two

BLOCK = 1024


@triton.jit
def pointwise_kernel(
    x: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    period: tl.tensor,
    token_stride: tl.tensor,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + token * token_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
    if FUNCTION == "scale":
        y *= scale
    elif FUNCTION == "soft_cap":
        y = tanh(y / scale) * scale
    elif FUNCTION == "fake_quantize_fp8":
        y = tl.where(y == y, decode_fp8(encode_fp8(tl.div_rn(y, scale))) * scale, y)
    else:
        periods = tl.floor(tl.div_rn((tl.load(positions + token) + 1).to(tl.float32), period))
        y *= 1 + scale * tl.log(1 + periods)
    tl.store(out + token * WIDTH + columns, y, columns < WIDTH)


def _apply(
    dispatcher: TritonDispatcher,
    function: str,
    x: Tensor,
    scale: float,
    positions: Tensor | None = None,
    period: float = 1.0,
) -> Tensor:
    rows = x.reshape(len(x), -1)
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    width = rows.shape[1]
    block = min(BLOCK, next_power_of_two(width))
    out = x.new_empty(x.shape)
    arguments = rows, out, positions, float(scale), float(period), rows.stride(0)
    grid = (len(x), ceil_div(width, block))
    dispatcher.launch(pointwise_kernel, grid, *arguments, FUNCTION=function, WIDTH=width, BLOCK=block)
    return out


@triton.jit
def gate_kernel(
    x: Strided, gates: Strided, result: Epilogue, DIM: tl.constexpr, GATE_DIM: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Grid: tokens, blocks of all their heads' channels."""
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exist = columns < result.WIDTH
    y = tl.load(row_starts(x, token, columns // DIM) + columns % DIM, exist, 0.0).to(tl.float32)
    factors = tl.load(row_starts(gates, token, columns // DIM) + columns % GATE_DIM, exist, 0.0).to(tl.float32)
    store_result(result, y * activate(factors, result.ACTIVATION), token.to(tl.int64) * result.WIDTH + columns, exist)


@KERNELS.register(ops.gate)
def gate(
    dispatcher: TritonDispatcher, x: Tensor, gates: Tensor, activation: str, residual: Tensor | None = None
) -> Tensor:
    out = dispatcher.empty(x, *x.shape, dtype=dispatcher.result_dtype(residual))
    result = describe_epilogue(out.flatten(1), None, activation, residual)
    width = x.shape[1:].numel()
    block = min(BLOCK, next_power_of_two(width))
    sizes = {"DIM": x.shape[-1], "GATE_DIM": gates.shape[-1], "BLOCK": block}
    dispatcher.launch(gate_kernel, (len(x), ceil_div(width, block)), strided(x), strided(gates), result, **sizes)
    return out


@KERNELS.register(ops.scale)
def scale(dispatcher: TritonDispatcher, x: Tensor, factor: float) -> Tensor:
    return _apply(dispatcher, "scale", x, factor)


@KERNELS.register(ops.soft_cap)
def soft_cap(dispatcher: TritonDispatcher, x: Tensor, cap: float) -> Tensor:
    return _apply(dispatcher, "soft_cap", x, cap)


@KERNELS.register(ops.fake_quantize_fp8)
def fake_quantize_fp8(dispatcher: TritonDispatcher, x: Tensor, scale: float) -> Tensor:
    return _apply(dispatcher, "fake_quantize_fp8", x, scale)


@KERNELS.register(ops.scale_by_position)
def scale_by_position(
    dispatcher: TritonDispatcher, q: Tensor, positions: Tensor, scale: float, period: float
) -> Tensor:
    return _apply(dispatcher, "scale_by_position", q, scale, positions, period)


# PyTorch and NCCL do each of these in one launch already.


@KERNELS.register(ops.select)
def select(dispatcher: TritonDispatcher, x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices)


@KERNELS.register(ops.concat)
def concat(dispatcher: TritonDispatcher, *parts: Tensor) -> Tensor:
    return torch.cat(parts, dim=-1)


@KERNELS.register(ops.all_reduce)
def all_reduce(dispatcher: TritonDispatcher, x: Tensor, group: ProcessGroup) -> Tensor:
    """In float32 on every rank, since the first one's part includes the residual stream."""
    return group.all_reduce(x.float())
