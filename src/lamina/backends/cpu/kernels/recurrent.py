"""The short convolution, and linear attention."""

from typing import Any

from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.kernels.structs import batch_struct, heads_struct
from lamina.backends.cpu.tape import KERNELS, Tape


@KERNELS.register(ops.causal_conv)
def causal_conv(tape: Tape, x: Tensor, weights: ops.ConvWeights, history: Tensor, batch: ops.ForwardBatch) -> Tensor:
    num_slots, capacity, channels = history.shape
    size = len(weights.taps)
    native.check(1 <= size <= capacity, "a history as long as the convolution")
    out = tape.empty(*x.shape)
    call = native.lib.CausalConv(
        x=tape.address(x, len(batch.slots), channels, strided=1),
        x_stride=x.stride(0),
        channels=channels,
        batch=batch_struct(tape, batch, num_slots),
        weight=tape.address(weights.taps, size, channels),
        taps=size,
        bias=tape.address(weights.bias, channels),
        activation=native.lib.Activation[weights.activation],
        history=tape.address(history, *history.shape),
        capacity=capacity,
        out=out.data_ptr(),
    )
    tape.add(call)
    return out


@KERNELS.register(ops.linear_attention)
def linear_attention(
    tape: Tape,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    time_steps: Tensor,
    betas: Tensor | None,
    recurrence: ops.Recurrence,
    states: Tensor,
    batch: ops.ForwardBatch,
) -> Tensor:
    num_slots, capacity, heads, key_dim, value_dim = states.shape
    if max(key_dim, value_dim) > native.lib.MAX_STATE_DIM:
        return NotImplemented
    tokens = len(batch.slots)
    key_heads = k.shape[1]
    native.check(capacity >= 1 and heads % key_heads == 0, "a state, and as many value heads for each key head")

    def by_head(x: Tensor) -> Any:
        return heads_struct(tape, x[:, :, None], tokens, heads, 1)

    out = tape.empty(tokens, heads, value_dim)
    call = native.lib.LinearAttention(
        queries=heads_struct(tape, q, tokens, key_heads, key_dim),
        keys=heads_struct(tape, k, tokens, key_heads, key_dim),
        values=heads_struct(tape, v, tokens, heads, value_dim),
        time_steps=by_head(time_steps),
        batch=batch_struct(tape, batch, num_slots),
        decay_rates=tape.address(recurrence.decay_rates, heads),
        time_step_bias=tape.address(recurrence.time_step_bias, heads),
        skip=tape.address(recurrence.skip, heads),
        min_time_step=recurrence.min_time_step,
        max_time_step=recurrence.max_time_step,
        states=tape.address(states, *states.shape),
        capacity=capacity,
        out=out.data_ptr(),
    )
    if betas is not None:
        call.betas = by_head(betas)
    tape.add(call)
    return out
