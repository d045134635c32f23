"""RMSNorm and LayerNorm: alone, or in one pass with the residual add of the product before."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher, constants
from lamina.backends.triton.kernels.epilogue import Epilogue, Sums, Unfinished, describe_epilogue, finish, store_result
from lamina.backends.triton.kernels.layout import Strided, load_rows, row_starts, strided
from lamina.backends.triton.kernels.numerics import rms_normalize
from lamina.utils.numbers import ceil_div, next_power_of_two

MIN_ELEMENTS = 1024  # for a program, which takes several rows if they are short
ELEMENTS_PER_WARP = 256


class Norm(NamedTuple):
    weight: tl.tensor | None
    EPS: tl.constexpr
    SUBTRACT_MEAN: tl.constexpr
    WEIGHT_ROWS: tl.constexpr  # 1, or one for each head


@triton.jit
def _normalize_and_store(x: tl.tensor, norm: Norm, result: Epilogue, rows: tl.tensor, live: tl.tensor) -> None:
    """x is float32 [rows, block], with zeros beyond the width."""
    channels = tl.arange(0, x.shape[1])[None, :]
    exist = channels < result.WIDTH
    if norm.SUBTRACT_MEAN:
        x = tl.where(exist, x - tl.sum(x, 1)[:, None] / result.WIDTH, 0.0)
    y = rms_normalize(x, result.WIDTH, norm.EPS)
    if norm.weight is not None:
        if norm.WEIGHT_ROWS > 1:
            y *= tl.load(norm.weight + rows[:, None] % norm.WEIGHT_ROWS * result.WIDTH + channels, exist, 0.0)
        else:
            y *= tl.load(norm.weight + channels, exist, 0.0)
    if result.bias is not None:
        y += tl.load(result.bias + channels, exist, 0.0)
    store_result(result, y, rows.to(tl.int64)[:, None] * result.WIDTH + channels, live[:, None] & exist)


@triton.jit(do_not_specialize=["num_rows"])
def norm_kernel(
    x: Strided,
    norm: Norm,
    result: Epilogue,
    num_rows: tl.tensor,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < num_rows
    values = load_rows(row_starts(x, rows // HEADS, rows % HEADS), live, tl.arange(0, BLOCK), result.WIDTH)
    _normalize_and_store(values.to(tl.float32), norm, result, rows, live)


@triton.jit
def add_norm_kernel(sums: Sums, epilogue: Epilogue, norm: Norm, result: Epilogue, BLOCK: tl.constexpr) -> None:
    """Finishes a token's product, which gives the new residual stream, and normalizes that."""
    token = tl.program_id(0)
    x = finish(sums, epilogue, token, tl.arange(0, BLOCK)[None, :])
    rows = token + tl.arange(0, 1)
    _normalize_and_store(x.to(tl.float32), norm, result, rows, rows >= 0)


@KERNELS.register(ops.norm)
def norm(
    dispatcher: TritonDispatcher,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    subtract_mean: bool,
    residual: Tensor | None = None,
) -> Tensor:
    product = dispatcher.take_deferred(x)  # First, because it may be what the residual is waiting for.
    width = x.shape[-1]
    block = next_power_of_two(width)
    num_rows = x.numel() // width
    num_warps = min(32, max(4, block // ELEMENTS_PER_WARP))
    weight_rows = 1 if weight is None else weight.numel() // width
    parameters = Norm(weight, **constants(EPS=eps, SUBTRACT_MEAN=subtract_mean, WEIGHT_ROWS=weight_rows))
    out = dispatcher.empty(x, *x.shape, dtype=dispatcher.result_dtype(residual))
    result = describe_epilogue(out, bias, residual=residual)
    if product:
        assert isinstance(product, Unfinished)
        arguments = product.sums, product.epilogue, parameters, result
        dispatcher.launch(add_norm_kernel, (num_rows,), *arguments, BLOCK=block, num_warps=num_warps)
        return out
    rows = max(1, MIN_ELEMENTS // block)
    dispatcher.launch(
        norm_kernel,
        (ceil_div(num_rows, rows),),
        strided(x.reshape(len(x), -1, width)),
        parameters,
        result,
        num_rows,
        HEADS=num_rows // len(x),
        ROWS=rows,
        BLOCK=block,
        num_warps=num_warps,
    )
    return out
