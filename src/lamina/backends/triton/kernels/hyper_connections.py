"""Hyper-connections: the weights for a layer's streams, and the mixing by them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher
from lamina.backends.triton.kernels.epilogue import Epilogue, describe_epilogue, store_result
from lamina.backends.triton.kernels.layout import Strided, row_starts, strided
from lamina.backends.triton.kernels.numerics import INFINITY, sigmoid
from lamina.utils.numbers import ceil_div, next_power_of_two

BLOCK = 1024


@triton.jit
def _scaled(row: tl.tensor, bias: tl.tensor, scale: tl.tensor, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(row + indices, mask, 0.0).to(tl.float32) * tl.load(scale) + tl.load(bias + indices, mask, 0.0)


@triton.jit
def connection_weights_kernel(
    logits: Strided,
    bias: tl.tensor,
    scales: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    STREAMS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = row_starts(logits, token, 0)
    streams = tl.arange(0, BLOCK)
    exist = streams < STREAMS
    tl.store(pre + token * STREAMS + streams, sigmoid(_scaled(row, bias, scales, streams, exist)) + EPS, exist)
    if post is not None:
        spread = 2 * sigmoid(_scaled(row, bias, scales + 1, STREAMS + streams, exist))
        tl.store(post + token * STREAMS + streams, spread, exist)
        both = exist[:, None] & exist[None, :]
        mix = _scaled(row, bias, scales + 2, (2 + streams[:, None]) * STREAMS + streams[None, :], both)  # [from, to]
        mix = tl.where(exist[None, :], mix, -INFINITY)
        mix = tl.exp(mix - tl.max(mix, 1)[:, None])
        mix = tl.where(both, mix / tl.sum(mix, 1)[:, None] + EPS, 0.0)
        mix = tl.where(both, mix / (tl.sum(mix, 0)[None, :] + EPS), 0.0)
        for _ in range(ITERATIONS - 1):
            mix = tl.where(both, mix / (tl.sum(mix, 1)[:, None] + EPS), 0.0)
            mix = tl.where(both, mix / (tl.sum(mix, 0)[None, :] + EPS), 0.0)
        tl.store(comb + (token * STREAMS + streams[None, :]) * STREAMS + streams[:, None], mix, both)


@triton.jit
def mix_streams_kernel(
    weights: tl.tensor,
    x: Strided,
    epilogue: Epilogue,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    outputs = tl.arange(0, BLOCK_O)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = token * OUTPUTS + outputs
    y = tl.full((BLOCK_O, BLOCK), 0.0, tl.float32)
    for stream in tl.static_range(INPUTS):
        values = tl.load(row_starts(x, token, stream) + columns, columns < epilogue.WIDTH, 0.0).to(tl.float32)
        y += tl.load(weights + rows * INPUTS + stream, outputs < OUTPUTS, 0.0) * values
    store_result(epilogue, y, rows * epilogue.WIDTH + columns, (outputs < OUTPUTS) & (columns < epilogue.WIDTH))


@KERNELS.register(ops.hyper_connection_weights)
def hyper_connection_weights(
    dispatcher: TritonDispatcher,
    logits: Tensor,
    bias: Tensor,
    scales: Tensor,
    streams: int,
    sinkhorn_iterations: int,
    eps: float,
) -> tuple[Tensor, ...]:
    shapes = [(1, streams), (streams, 1), (streams, streams)][: len(scales)]
    results = tuple(dispatcher.empty(logits, len(logits), *shape, dtype=torch.float32) for shape in shapes)
    pre, post, comb = results if len(results) == 3 else (results[0], None, None)
    dispatcher.launch(
        connection_weights_kernel,
        (len(logits),),
        strided(logits),
        bias,
        scales,
        pre,
        post,
        comb,
        STREAMS=streams,
        ITERATIONS=sinkhorn_iterations,
        EPS=eps,
        BLOCK=next_power_of_two(streams),
        num_warps=1,
    )
    return results


@KERNELS.register(ops.mix_streams)
def mix_streams(dispatcher: TritonDispatcher, weights: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
    num_tokens, outputs, inputs = weights.shape
    width = x.shape[2]
    block = min(BLOCK, next_power_of_two(width))
    out = dispatcher.empty(x, num_tokens, outputs, width, dtype=torch.float32)  # as every residual stream is
    dispatcher.launch(
        mix_streams_kernel,
        (num_tokens, ceil_div(width, block)),
        weights.contiguous(),
        strided(x),
        describe_epilogue(out, residual=residual),
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_O=next_power_of_two(outputs),
        BLOCK=block,
    )
    return out
