"""The gated delta rule and Mamba-2. A program keeps some columns of one head's state in its registers.

It takes a prompt in chunks, as matrix products. The last tokens, whose states the ring keeps, go one at a time, and
so does decoding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher, constants
from lamina.backends.triton.kernels.attention import MIN_BLOCK, find_block_starts
from lamina.backends.triton.kernels.layout import Strided, load_rows, row_starts, store_rows, strided
from lamina.backends.triton.kernels.numerics import clamp, sigmoid, softplus
from lamina.ops import recurrent
from lamina.utils.numbers import ceil_div, next_power_of_two

CHUNK_LEVELS = tl.constexpr(4)
CHUNK = tl.constexpr(2**4)  # tokens
NORM_EPS = tl.constexpr(recurrent.NORM_EPS)
STATE_ELEMENTS = 4096  # for a program
WHOLE_SEQUENCES = 2**30  # as a number of tokens in a block


class Inputs(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    time_steps: Strided
    betas: Strided  # unread without IS_DELTA_RULE
    decay_rates: tl.tensor
    time_step_bias: tl.tensor
    skip: tl.tensor | None
    out: tl.tensor
    IS_DELTA_RULE: tl.constexpr
    MIN_TIME_STEP: tl.constexpr
    MAX_TIME_STEP: tl.constexpr
    HEADS: tl.constexpr
    GROUP: tl.constexpr  # value heads for each key head
    KEY_DIM: tl.constexpr
    VALUE_DIM: tl.constexpr


class Tokens(NamedTuple):
    """An `ops.recurrent.ScanInputs`, for one head. Tokens that are not live leave a state as it is."""

    q: tl.tensor  # [tokens, key channels]
    k: tl.tensor
    v: tl.tensor  # [tokens, columns]
    log_decays: tl.tensor  # [tokens]
    gains: tl.tensor


@triton.jit
def _load(x: Inputs, tokens: tl.tensor, live: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> Tokens:
    head = tl.program_id(1)
    q = load_rows(row_starts(x.q, tokens, head // x.GROUP), live, rows, x.KEY_DIM).to(tl.float32)
    k = load_rows(row_starts(x.k, tokens, head // x.GROUP), live, rows, x.KEY_DIM).to(tl.float32)
    v = load_rows(row_starts(x.v, tokens, head), live, columns, x.VALUE_DIM).to(tl.float32)
    raw = tl.load(row_starts(x.time_steps, tokens, 0) + head, live, 0.0).to(tl.float32)
    time_steps = clamp(softplus(raw + tl.load(x.time_step_bias + head)), x.MIN_TIME_STEP, x.MAX_TIME_STEP)
    gains = time_steps
    if x.IS_DELTA_RULE:
        q *= tl.rsqrt((tl.sum(q * q, 1) + NORM_EPS) * x.KEY_DIM)[:, None]
        k *= tl.rsqrt(tl.sum(k * k, 1) + NORM_EPS)[:, None]
        gains = sigmoid(tl.load(row_starts(x.betas, tokens, 0) + head, live, 0.0).to(tl.float32))
    return Tokens(q, k, v, tl.where(live, -tl.load(x.decay_rates + head) * time_steps, 0.0), gains)


@triton.jit
def _store(x: Inputs, tokens: tl.tensor, live: tl.tensor, columns: tl.tensor, y: tl.tensor, v: tl.tensor) -> None:
    head = tl.program_id(1)
    if x.skip is not None:
        y += tl.load(x.skip + head) * v
    store_rows(x.out + (tokens.to(tl.int64) * x.HEADS + head) * x.VALUE_DIM, live, columns, x.VALUE_DIM, y)


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, from the inverses of diagonal blocks of twice the size each time.

    A power series would take fewer products, but its terms grow a thousandfold where keys repeat.
    """
    rows = tl.arange(0, CHUNK)[:, None]
    columns = tl.arange(0, CHUNK)[None, :]
    inverse = (rows == columns).to(tl.float32) - tl.where((rows ^ columns) == 1, lower, 0.0)
    for level in tl.static_range(1, CHUNK_LEVELS):
        corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _chunk(state: tl.tensor, t: Tokens, IS_DELTA_RULE: tl.constexpr, PRECISION: tl.constexpr) -> tuple:
    """The state after a chunk, and its outputs. Each update depends on earlier ones: a triangular system."""
    steps = tl.arange(0, CHUNK)
    since_start = tl.cumsum(t.log_decays, 0)
    is_seen = steps[:, None] >= steps[None, :]
    between = tl.exp(tl.where(is_seen, since_start[:, None] - since_start[None, :], -float("inf")))
    carried = tl.exp(since_start)[:, None]
    keys = tl.trans(t.k)

    # The queries go first, which frees their registers for the rest.
    scores = between * tl.dot(t.q, keys, input_precision=PRECISION)
    y = carried * tl.dot(t.q, state, input_precision=PRECISION)

    updates = t.gains[:, None] * t.v
    if IS_DELTA_RULE:
        updates -= t.gains[:, None] * carried * tl.dot(t.k, state, input_precision=PRECISION)
        overlaps = t.gains[:, None] * between * tl.dot(t.k, keys, input_precision=PRECISION)
        lower = tl.where(steps[:, None] > steps[None, :], overlaps, 0.0)
        updates = tl.dot(_invert(lower, PRECISION), updates, input_precision=PRECISION)

    y = tl.dot(scores, updates, y, input_precision=PRECISION)
    total = tl.sum(t.log_decays, 0)
    until_end = tl.exp(tl.minimum(total - since_start, 0.0))[:, None]
    return tl.dot(keys, until_end * updates, state * tl.exp(total), input_precision=PRECISION), y


@triton.jit(do_not_specialize=["capacity", "num_tokens"])
def linear_attention_kernel(
    x: Inputs,
    states: tl.tensor,
    capacity: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    sequence_starts: tl.tensor,
    num_tokens: tl.tensor,
    MAX_QUERY: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Grid: sequences, value heads, blocks of columns.

    Without `sequence_starts` there is a program for each token, and those that start a sequence do its work.
    """
    if sequence_starts is not None:
        first = tl.load(sequence_starts + tl.program_id(0))
        end = tl.load(sequence_starts + tl.program_id(0) + 1)
    else:
        first = tl.program_id(0)
        following = first + tl.arange(0, MAX_QUERY)
        end = first + tl.sum((tl.load(slots + following, following < num_tokens, -1) == tl.load(slots + first)), 0)
        end = end.to(tl.int32)
    slot = tl.load(slots + first)
    if tl.load(slots + first - 1, first > 0, -1) != slot:
        shift = tl.load(positions + first) - first  # from a token to its position
        rows = tl.arange(0, BLOCK_K)
        columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
        has_row = rows < x.KEY_DIM
        STATE: tl.constexpr = x.HEADS * x.KEY_DIM * x.VALUE_DIM
        ring = states + slot.to(tl.int64) * capacity * STATE + (tl.program_id(1) * x.KEY_DIM + rows) * x.VALUE_DIM
        previous = (first + shift - 1 + capacity) % capacity
        state = load_rows(ring + previous * STATE, has_row & (first + shift > 0), columns, x.VALUE_DIM)

        if sequence_starts is not None:
            chunks_end = tl.maximum(first, end - capacity)
            for start in range(first, chunks_end, CHUNK):
                tokens = start + tl.arange(0, CHUNK)
                chunk = _load(x, tokens, tokens < chunks_end, rows, columns)
                state, y = _chunk(state, chunk, x.IS_DELTA_RULE, PRECISION)
                _store(x, tokens, tokens < chunks_end, columns, y, chunk.v)
            first = chunks_end

        tl.debug_barrier()  # Every thread has read the state that is overwritten below.
        for token in range(first, end):
            alone = token + tl.arange(0, 1)
            t = _load(x, alone, alone < end, rows, columns)
            key = tl.trans(t.k)
            state *= tl.exp(t.log_decays)[:, None]
            update = t.v
            if x.IS_DELTA_RULE:
                update -= tl.sum(key * state, 0)[None, :]
            state += key * (t.gains[:, None] * update)
            _store(x, alone, alone < end, columns, tl.sum(tl.trans(t.q) * state, 0)[None, :], t.v)
            store_rows(ring + (token + shift) % capacity * STATE, has_row, columns, x.VALUE_DIM, state)


@KERNELS.register(ops.linear_attention)
def linear_attention(
    dispatcher: TritonDispatcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    time_steps: Tensor,
    betas: Tensor | None,
    recurrence: ops.Recurrence,
    states: Tensor,
    batch: ops.ForwardBatch,
) -> Tensor:
    _, capacity, heads, key_dim, value_dim = states.shape
    num_tokens = len(v)
    out = dispatcher.empty(v, num_tokens, heads, value_dim)
    sizes = constants(HEADS=heads, GROUP=heads // k.shape[1], KEY_DIM=key_dim, VALUE_DIM=value_dim)
    limits = constants(MIN_TIME_STEP=float(recurrence.min_time_step), MAX_TIME_STEP=float(recurrence.max_time_step))
    inputs = Inputs(
        strided(q),
        strided(k),
        strided(v),
        strided(time_steps),
        strided(time_steps if betas is None else betas),
        recurrence.decay_rates,
        recurrence.time_step_bias,
        recurrence.skip,
        out,
        **constants(IS_DELTA_RULE=betas is not None),
        **limits,
        **sizes,
    )
    # In a graph the sequences are not known.
    by_token = dispatcher.static or batch.max_query_len == 1
    starts = None if by_token else find_block_starts(dispatcher, batch, WHOLE_SEQUENCES)
    block_k = max(MIN_BLOCK, next_power_of_two(key_dim))
    block_v = max(MIN_BLOCK, min(next_power_of_two(value_dim), STATE_ELEMENTS // block_k))
    if not by_token:
        block_v = MIN_BLOCK  # With more, a chunk's products spill registers on Ampere.
    dispatcher.launch(
        linear_attention_kernel,
        (num_tokens if starts is None else len(starts) - 1, heads, ceil_div(value_dim, block_v)),
        inputs,
        states,
        capacity,
        batch.slots,
        batch.positions,
        starts,
        num_tokens,
        MAX_QUERY=next_power_of_two(batch.max_query_len) if by_token else 0,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        PRECISION="ieee" if dispatcher.dtype == torch.float32 else "tf32",
        num_warps=4 if by_token else 8,
        num_stages=1,
    )
    return out
