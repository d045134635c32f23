"""The short convolution along a sequence's tokens."""

import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher
from lamina.backends.triton.kernels.compression import keep_last_tokens
from lamina.backends.triton.kernels.layout import Strided, row_starts, strided
from lamina.backends.triton.kernels.numerics import activate
from lamina.utils.numbers import ceil_div, next_power_of_two

BLOCK = 1024


@triton.jit(do_not_specialize=["capacity"])
def causal_conv_kernel(
    x: Strided,
    taps: tl.tensor,
    bias: tl.tensor,
    history: tl.tensor,
    capacity: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exist = channels < WIDTH
    slot = tl.load(slots + token)
    position = tl.load(positions + token)
    y = tl.full((BLOCK,), 0.0, tl.float32)
    if bias is not None:
        y += tl.load(bias + channels, exist, 0.0)
    for back in tl.static_range(SIZE):
        is_needed = exist & (position >= back)
        in_batch = tl.load(slots + token - back, token >= back, -1) == slot
        place = slot.to(tl.int64) * capacity + tl.maximum(position - back, 0) % capacity
        earlier = tl.load(row_starts(x, token - back, 0) + channels, is_needed & in_batch, 0.0).to(tl.float32)
        earlier += tl.load(history + place * WIDTH + channels, is_needed & ~in_batch, 0.0)
        y += earlier * tl.load(taps + (SIZE - 1 - back) * WIDTH + channels, exist, 0.0)
    tl.store(out + token.to(tl.int64) * WIDTH + channels, activate(y, ACTIVATION), exist)


@KERNELS.register(ops.causal_conv)
def causal_conv(
    dispatcher: TritonDispatcher, x: Tensor, weights: ops.ConvWeights, history: Tensor, batch: ops.ForwardBatch
) -> Tensor:
    num_tokens, width = x.shape
    block = min(BLOCK, next_power_of_two(width))
    out = dispatcher.empty(x, num_tokens, width)
    dispatcher.launch(
        causal_conv_kernel,
        (num_tokens, ceil_div(width, block)),
        strided(x),
        weights.taps,
        weights.bias,
        history,
        history.shape[1],
        batch.slots,
        batch.positions,
        out,
        ACTIVATION=weights.activation,
        SIZE=len(weights.taps),
        WIDTH=width,
        BLOCK=block,
    )
    keep_last_tokens(dispatcher, x, history, batch)
    return out
