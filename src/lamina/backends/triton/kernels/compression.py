"""DeepSeek-V4's compressor, and its indexer."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TRITON_DTYPES, TritonDispatcher, constants
from lamina.backends.triton.kernels.layout import (
    Cache,
    Strided,
    cache_operand_dtype,
    describe_cache,
    entry_starts,
    load_entries,
    load_rows,
    load_scales,
    locate,
    row_starts,
    store_entries,
    strided,
)
from lamina.backends.triton.kernels.numerics import INFINITY, rms_normalize
from lamina.backends.triton.kernels.rope import Pairing, is_overwritten, pair_of, rotate
from lamina.backends.triton.kernels.selection import cutoff_for, mass_from
from lamina.utils.numbers import ceil_div, next_power_of_two

POOL_ELEMENTS = 2048  # that a program reads at a time
COPY_BLOCK = 1024
ENTRY_BLOCK = 64
MAX_SCORE_SPLITS = 256
MAX_SCORES = 2**26  # The indexer takes so few tokens at a time that it holds no more scores than this.


class Compressor(NamedTuple):
    """`ops.CompressorWeights`, and how its tokens are pooled."""

    position_bias: tl.tensor
    norm_weight: tl.tensor
    inv_freq: tl.tensor
    EPS: tl.constexpr
    ROPE_SCALE: tl.constexpr
    RATIO: tl.constexpr
    SPANS: tl.constexpr


@triton.jit(do_not_specialize=["capacity"])
def compress_kernel(
    x: Strided,
    pending: tl.tensor,
    capacity: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    compressor: Compressor,
    pairing: Pairing,
    entries: Cache,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program for each token. One that finishes an entry pools it, from the batch and from the pending ring."""
    RATIO: tl.constexpr = compressor.RATIO
    DIM: tl.constexpr = entries.DIM
    POOLED: tl.constexpr = compressor.SPANS * RATIO
    HALF: tl.constexpr = compressor.SPANS * DIM  # A token's values come before its gates.
    token = tl.program_id(0)
    position = tl.load(positions + token)
    if (position + 1) % RATIO == 0:
        slot = tl.load(slots + token).to(tl.int64)
        channels = tl.arange(0, BLOCK_D)
        largest = tl.full((BLOCK_D,), -1e30, tl.float32)
        total = tl.full((BLOCK_D,), 0.0, tl.float32)
        pooled = tl.full((BLOCK_D,), 0.0, tl.float32)
        for start in range(0, POOLED, BLOCK_T):
            steps = start + tl.arange(0, BLOCK_T)
            back = POOLED - 1 - steps
            live = (back >= 0) & (back <= position)
            in_batch = tl.load(slots + token - back, live & (back <= token), -1) == slot
            in_ring = live & ~in_batch
            own = steps // RATIO * DIM  # With two spans, the earlier one gives its first channels.
            new = row_starts(x, token - back, 0) + own
            old = pending + (slot * capacity + (position - back) % capacity) * 2 * HALF + own
            values = load_rows(new, in_batch, channels, DIM).to(tl.float32) + load_rows(old, in_ring, channels, DIM)
            gates = load_rows(new + HALF, in_batch, channels, DIM).to(tl.float32)
            gates += load_rows(old + HALF, in_ring, channels, DIM)
            gates += load_rows(compressor.position_bias + steps % RATIO * HALF + own, live, channels, DIM)
            gates = tl.where(live[:, None], gates, -INFINITY)
            new_largest = tl.maximum(largest, tl.max(gates, 0))
            correction = tl.exp(largest - new_largest)
            weights = tl.exp(gates - new_largest[None, :])
            total = total * correction + tl.sum(weights, 0)
            pooled = pooled * correction + tl.sum(weights * values, 0)
            largest = new_largest

        entry = rms_normalize((pooled / total)[None, :], DIM, compressor.EPS)
        entry *= tl.load(compressor.norm_weight + channels, channels < DIM, 0.0)[None, :]
        pairs, _, turns = pair_of(channels, pairing)
        angles = (position + 1 - RATIO).to(tl.float32) * tl.load(compressor.inv_freq + pairs, turns, 0.0)
        entry = rotate(entry, tl.cos(angles) * compressor.ROPE_SCALE, tl.sin(angles) * compressor.ROPE_SCALE, pairing)
        head = tl.arange(0, 1)
        store_entries(entries, slot, head, position // RATIO, head == 0, entry)


@triton.jit(do_not_specialize=["capacity"])
def keep_pending_kernel(
    x: Strided,
    pending: tl.tensor,
    capacity: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = (columns < WIDTH) & ~is_overwritten(slots, token, capacity)
    place = tl.load(slots + token).to(tl.int64) * capacity + tl.load(positions + token) % capacity
    tl.store(pending + place * WIDTH + columns, tl.load(row_starts(x, token, 0) + columns, mask), mask)


@triton.jit(do_not_specialize=["scores_stride"], do_not_specialize_on_alignment=["slots", "positions"])
def index_scores_kernel(
    q: Strided,
    head_weights: Strided,
    keys: Cache,
    slots: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Grid: tokens, splits of each one's finished entries. A token that will see them all needs no scores."""
    token = tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + token) + 1) // RATIO
    if count > TOP_K:
        slot = tl.load(slots + token).to(tl.int64)
        heads = tl.arange(0, BLOCK_H)
        channels = tl.arange(0, BLOCK_D)
        queries = tl.trans(load_rows(row_starts(q, token, heads), heads < HEADS, channels, keys.DIM).to(DTYPE))
        weights = tl.load(row_starts(head_weights, token, 0) + heads, heads < HEADS, 0.0).to(tl.float32)
        for start in range(tl.program_id(1) * BLOCK_N, count, tl.num_programs(1) * BLOCK_N):
            indices = start + tl.arange(0, BLOCK_N)
            live = indices < count
            outer, offsets = locate(keys, slot, indices, live)
            block = load_entries(entry_starts(keys, outer, 0 * slot, offsets), live, channels, keys.DIM, DTYPE)
            by_head = tl.dot(block, queries, input_precision="ieee")
            totals = tl.sum(tl.maximum(by_head, 0.0) * weights[None, :], 1)
            if keys.scales is not None:
                totals *= load_scales(keys, outer, 0, offsets, live)
            tl.store(scores + token * scores_stride + indices, totals, live)


@triton.jit(do_not_specialize=["scores_stride"], do_not_specialize_on_alignment=["positions", "out"])
def index_topk_kernel(
    all_scores: tl.tensor,
    scores_stride: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists a token's best entries in their own order. Of equal scores, the earlier entry wins."""
    token = tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + token) + 1) // RATIO
    chosen = out + token * TOP_K
    for start in range(0, TOP_K, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(chosen + places, tl.where(places < count, places, -1), places < TOP_K)
    if count > TOP_K:
        tl.debug_barrier()
        scores = all_scores + token * scores_stride
        cutoff = cutoff_for(scores, count, TOP_K, None, BLOCK)
        surplus = mass_from(scores, count, cutoff, None, BLOCK).to(tl.int32) - TOP_K
        ties_left = -surplus
        for start in range(0, count, BLOCK):
            indices = start + tl.arange(0, BLOCK)
            ties_left += tl.sum((tl.load(scores + indices, indices < count, float("nan")) == cutoff).to(tl.int32), 0)
        found = 0
        for start in range(0, count, BLOCK):
            indices = start + tl.arange(0, BLOCK)
            block = tl.load(scores + indices, indices < count, float("nan"))
            ties = (block == cutoff).to(tl.int32)
            kept = ((block > cutoff) | ((ties != 0) & (tl.cumsum(ties, 0) <= ties_left))).to(tl.int32)
            tl.store(chosen + found + tl.cumsum(kept, 0) - 1, indices, kept != 0)
            found += tl.sum(kept, 0)
            ties_left -= tl.sum(ties, 0)


@KERNELS.register(ops.compress)
def compress(
    dispatcher: TritonDispatcher,
    x: Tensor,
    weights: ops.CompressorWeights,
    kv: ops.CompressedKV,
    batch: ops.ForwardBatch,
) -> tuple[()]:
    num_tokens = len(x)
    dim = kv.entries.dim
    pairs = len(weights.inv_freq)
    block_d = next_power_of_two(dim)
    tokens = strided(x), kv.pending, kv.pending.shape[1], batch.slots, batch.positions
    pooling = constants(EPS=weights.eps, ROPE_SCALE=weights.rope_scale, RATIO=kv.ratio, SPANS=kv.spans_per_entry)
    dispatcher.launch(
        compress_kernel,
        (num_tokens,),
        *tokens,
        Compressor(weights.position_bias, weights.norm_weight, weights.inv_freq, **pooling),
        Pairing(**constants(PAIRS=pairs, INTERLEAVED=True, OFFSET=dim - 2 * pairs)),
        describe_cache(dispatcher, kv.entries),
        BLOCK_T=min(next_power_of_two(kv.spans_per_entry * kv.ratio), max(1, POOL_ELEMENTS // block_d)),
        BLOCK_D=block_d,
        num_warps=8,
        maxnreg=128,  # Left to itself, the assembler spills to fit more programs.
    )
    keep_last_tokens(dispatcher, x, kv.pending, batch)
    return ()


def keep_last_tokens(dispatcher: TritonDispatcher, x: Tensor, ring: Tensor, batch: ops.ForwardBatch) -> None:
    """Into [slots, capacity, width]. It is a launch of its own, as they take the places of some that were in use."""
    num_tokens, width = x.shape
    block = min(COPY_BLOCK, next_power_of_two(width))
    arguments = strided(x), ring, ring.shape[1], batch.slots, batch.positions
    dispatcher.launch(keep_pending_kernel, (num_tokens, ceil_div(width, block)), *arguments, WIDTH=width, BLOCK=block)


@KERNELS.register(ops.indexer_topk)
def indexer_topk(
    dispatcher: TritonDispatcher,
    q: Tensor,
    head_weights: Tensor,
    keys: ops.KVTensor,
    ratio: int,
    top_k: int,
    batch: ops.ForwardBatch,
) -> Tensor:
    num_tokens, num_heads, dim = q.shape
    capacity = keys.capacity
    at_once = min(num_tokens, max(1, MAX_SCORES // capacity))
    scores = dispatcher.empty(q, at_once, capacity, dtype=torch.float32)
    out = dispatcher.empty(q, num_tokens, top_k, dtype=torch.int32)
    dtype = cache_operand_dtype(keys, dispatcher.dtype)
    for start in range(0, num_tokens, at_once):
        tokens = slice(start, start + at_once)
        positions = batch.positions[tokens]
        dispatcher.launch(
            index_scores_kernel,
            (len(positions), dispatcher.num_splits(len(positions), MAX_SCORE_SPLITS)),
            strided(q[tokens]),
            strided(head_weights[tokens]),
            describe_cache(dispatcher, keys),
            batch.slots[tokens],
            positions,
            scores,
            capacity,
            RATIO=ratio,
            TOP_K=top_k,
            HEADS=num_heads,
            BLOCK_H=max(16, next_power_of_two(num_heads)),
            BLOCK_N=16 if dtype == torch.float32 else ENTRY_BLOCK,
            BLOCK_D=max(16, next_power_of_two(dim)),
            DTYPE=TRITON_DTYPES[dtype],
        )
        arguments = scores, capacity, positions, out[tokens]
        dispatcher.launch(index_topk_kernel, (len(positions),), *arguments, RATIO=ratio, TOP_K=top_k, BLOCK=1024)
    return out
