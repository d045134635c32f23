"""Attention that reads the cache in place. One kernel serves decode and prefill.

A program's rows are a block of one sequence's tokens, by the query heads that share a KV head, so each entry is read
once for all of those. Where that gives too few programs, as in decode, each one's keys are split among several, and
a second kernel merges their results. Lengths are read on the device, so no launch depends on them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TRITON_DTYPES, TritonDispatcher, constants
from lamina.backends.triton.kernels.layout import (
    FLOAT16_MAX,
    Strided,
    cache_operand_dtype,
    describe_cache,
    load_rows,
    row_starts,
    store_rows,
    strided,
)
from lamina.backends.triton.kernels.numerics import clamp
from lamina.backends.triton.kernels.online_softmax import LOG2_E, NO_SCORE, Queries, Run, Scoring, Source, State, attend
from lamina.utils.numbers import ceil_div, next_power_of_two, previous_power_of_two

MIN_BLOCK = 16  # of `tl.dot`
MAX_SPLITS = 32
SOFTMAX_BYTES = 8192  # of shared memory, for passing weights between warps
SCAN_BLOCK = tl.constexpr(1024)  # tokens


class Batch(NamedTuple):
    slots: tl.tensor
    positions: tl.tensor
    block_starts: tl.tensor | None  # Each block's first token, and then the end. Without them, each token is a block.
    SLIDING: tl.constexpr
    CHUNK: tl.constexpr


class Compressed(NamedTuple):
    """An `ops.CompressedView`."""

    source: Source
    indices: tl.tensor | None
    RATIO: tl.constexpr
    TOP_K: tl.constexpr


class Result(NamedTuple):
    """`sums` is [tokens, heads, splits, DIM]. With one split it is the output, and there are no statistics."""

    sums: tl.tensor
    largest: tl.tensor | None  # [tokens, heads, splits]
    totals: tl.tensor | None
    DIM: tl.constexpr


class Shape(NamedTuple):
    KV_HEADS: tl.constexpr
    GROUP: tl.constexpr  # query heads for each KV head
    BLOCK_H: tl.constexpr  # of those in a program
    BLOCK_M: tl.constexpr  # rows
    BLOCK_N: tl.constexpr  # keys
    MAIN: tl.constexpr  # channels: see `Queries`
    TAIL: tl.constexpr
    BLOCK_V: tl.constexpr
    DTYPE: tl.constexpr


@triton.jit
def _first_visible(batch: Batch, positions: tl.tensor) -> tl.tensor:
    if batch.CHUNK is not None:
        first = positions - positions % batch.CHUNK
    elif batch.SLIDING is not None:
        first = tl.maximum(positions + 1 - batch.SLIDING, 0)
    else:
        first = positions * 0
    return first


@triton.jit
def _count_earlier(slots: tl.tensor, slot: tl.tensor, token: tl.tensor) -> tl.tensor:
    """How many tokens this sequence has in the batch before that one."""
    counts = tl.full((SCAN_BLOCK,), 0, tl.int32)
    for start in range(0, token, SCAN_BLOCK):
        earlier = start + tl.arange(0, SCAN_BLOCK)
        counts += (tl.load(slots + earlier, earlier < token, -1) == slot).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def _load_queries(
    starts: tl.tensor, live: tl.tensor, channels: tl.tensor, DIM: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    q = load_rows(starts, live, channels, DIM)
    if tl.float16 == DTYPE and q.dtype != tl.float16:
        q = clamp(q.to(tl.float32), -FLOAT16_MAX, FLOAT16_MAX)
    return q.to(DTYPE)


@triton.jit
def attention_kernel(
    q: Strided,
    cached: Source,
    staged: Source,
    compressed: Compressed,
    scoring: Scoring,
    batch: Batch,
    result: Result,
    shape: Shape,
    HAS_STAGED: tl.constexpr,
    HAS_COMPRESSED: tl.constexpr,
    ONLY_COMPRESSED: tl.constexpr,
) -> None:
    """Grid: blocks of tokens by blocks of heads, splits. The last tokens see the most keys, and so start first."""
    HEAD_BLOCKS: tl.constexpr = (shape.GROUP + shape.BLOCK_H - 1) // shape.BLOCK_H
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program // HEAD_BLOCKS % shape.KV_HEADS
    block = program // (HEAD_BLOCKS * shape.KV_HEADS)
    if batch.block_starts is not None:
        token = tl.load(batch.block_starts + block)  # the first of `count`
        count = tl.load(batch.block_starts + block + 1) - token
    else:
        token = block
        count = 1
    slot = tl.load(batch.slots + token)
    position = tl.load(batch.positions + token)

    rows = tl.arange(0, shape.BLOCK_M)
    steps = rows // shape.BLOCK_H
    in_group = program % HEAD_BLOCKS * shape.BLOCK_H + rows % shape.BLOCK_H
    live = (steps < count) & (in_group < shape.GROUP)
    heads = kv_head * shape.GROUP + tl.minimum(in_group, shape.GROUP - 1)
    starts = row_starts(q, token + steps, heads)
    main = _load_queries(starts, live, tl.arange(0, shape.MAIN), cached.k.DIM, shape.DTYPE)
    if shape.TAIL:
        tail = _load_queries(starts, live, tl.arange(0, shape.TAIL) + shape.MAIN, cached.k.DIM, shape.DTYPE)
        queries = Queries(main, tail, heads, kv_head)
    else:
        queries = Queries(main, None, heads, kv_head)

    largest = tl.full((shape.BLOCK_M,), NO_SCORE, tl.float32)
    total = tl.full((shape.BLOCK_M,), 0.0, tl.float32)
    if scoring.sinks is not None:
        largest = tl.where(tl.program_id(1) == 0, tl.load(scoring.sinks + heads) * LOG2_E, largest)
        total = tl.where(tl.program_id(1) == 0, 1.0, total)
    state = State(largest, total, tl.full((shape.BLOCK_M, shape.BLOCK_V), 0.0, tl.float32))

    last = position + tl.minimum(steps, count - 1)
    first = _first_visible(batch, last)
    begin = _first_visible(batch, position)
    end = position + count
    if HAS_STAGED:
        cached_end = position - _count_earlier(batch.slots, slot, token)
        only_slot = tl.full((), 0, tl.int32)
        run = Run(only_slot, tl.maximum(begin, cached_end), end, first, last, token - position, None)
        state = attend(state, queries, staged, scoring, run, shape.BLOCK_N)
        end = cached_end
    if not ONLY_COMPRESSED:
        state = attend(state, queries, cached, scoring, Run(slot, begin, end, first, last, 0, None), shape.BLOCK_N)
    if HAS_COMPRESSED:
        if compressed.indices is not None:
            indices = compressed.indices + token.to(tl.int64) * compressed.TOP_K
            run = Run(slot, 0, compressed.TOP_K, first, last, 0, indices)
        else:
            finished = (position + count) // compressed.RATIO
            run = Run(slot, 0, finished, 0 * first, (last + 1) // compressed.RATIO - 1, 0, None)
        state = attend(state, queries, compressed.source, scoring, run, shape.BLOCK_N)

    largest, total, sums = state
    places = (token + steps).to(tl.int64) * (shape.KV_HEADS * shape.GROUP) + heads
    if result.totals is not None:
        places = places * tl.num_programs(1) + tl.program_id(1)
        tl.store(result.largest + places, largest, live)
        tl.store(result.totals + places, total, live)
        live &= total != 0  # A split with no keys leaves its sums unwritten.
    else:
        sums *= (1 / total)[:, None]
    store_rows(result.sums + places * result.DIM, live, tl.arange(0, shape.BLOCK_V), result.DIM, sums)


@triton.jit
def merge_kernel(parts: Result, out: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Grid: tokens by heads, blocks of channels."""
    row = tl.program_id(0).to(tl.int64)
    places = row * SPLITS + tl.arange(0, SPLITS)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    largest = tl.load(parts.largest + places)
    totals = tl.load(parts.totals + places)
    weights = tl.exp2(largest - tl.max(largest, 0))
    sums = load_rows(parts.sums + places * parts.DIM, totals != 0, channels, parts.DIM)
    y = tl.sum(sums * weights[:, None], 0) / tl.sum(totals * weights, 0)
    tl.store(out + row * parts.DIM + channels, y, channels < parts.DIM)


@triton.jit(do_not_specialize=["num_tokens"])
def block_starts_kernel(
    slots: tl.tensor, positions: tl.tensor, starts: tl.tensor, num_tokens: tl.tensor, BLOCK_T: tl.constexpr
) -> None:
    """A block starts with a sequence, and at each multiple of `BLOCK_T`. One program does it all."""
    found = 0
    for start in range(0, num_tokens, SCAN_BLOCK):
        tokens = start + tl.arange(0, SCAN_BLOCK)
        live = tokens < num_tokens
        is_first = tl.load(slots + tokens, live, 0) != tl.load(slots + tokens - 1, live & (tokens > 0), -1)
        starts_block = (live & (is_first | (tl.load(positions + tokens, live, 0) % BLOCK_T == 0))).to(tl.int32)
        tl.store(starts + found + tl.cumsum(starts_block, 0) - 1, tokens, starts_block != 0)
        found += tl.sum(starts_block, 0)
    tl.store(starts + found, num_tokens)


@dataclass(frozen=True)
class Selection:
    """Compressed entries, or those that an indexer has picked."""

    entries: ops.KVTensor
    ratio: int
    indices: Tensor | None
    is_all: bool = False  # that the queries see


@dataclass(frozen=True)
class Tiles:
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


def choose_tiles(
    dispatcher: TritonDispatcher, kv: ops.KV, rows: int, dtype: torch.dtype, has_key_bias: bool, is_indirect: bool
) -> Tiles:
    """`rows` is how many could share a program. Their sums must fit in its registers."""
    width = max(kv.keys.dim, kv.values.dim)
    if dtype == torch.float32 or has_key_bias:
        block_m, block_n, num_warps = 16, 16, 8
    elif width > 256:
        block_m, block_n, num_warps = 32, 32, 8
    elif rows <= 32:
        block_m, block_n, num_warps = 32, 64 if width <= 128 else 32, 4
    elif width > 128:
        block_m, block_n, num_warps = 64, 32, 8
    else:
        # Only Hopper multiplies keys straight from shared memory, and only if they need no converting.
        in_place = dispatcher.gpu.capability[0] == 9 and kv.keys.data.dtype == dtype
        block_m, block_n, num_warps = 128, 64 if in_place else 32, 8
    block_m = min(block_m, max(MIN_BLOCK, next_power_of_two(rows)))
    entry_bytes = next_power_of_two(width) * dtype.itemsize
    block_bytes = block_n * entry_bytes * (1 if kv.values_in_keys else 2)
    in_flight = dispatcher.num_stages(2, block_bytes, other_bytes=block_m * entry_bytes + SOFTMAX_BYTES)
    # Where a block's address is loaded first, that takes as many stages again.
    return Tiles(block_m, block_n, num_warps, 1 + in_flight * (2 if is_indirect else 1))


@KERNELS.register(ops.attention)
def attention(
    dispatcher: TritonDispatcher,
    q: Tensor,
    kv: ops.KV,
    window: ops.AttentionWindow,
    scoring: ops.Scoring,
    batch: ops.ForwardBatch,
    staged: ops.KV | None = None,
    compressed: ops.CompressedView | None = None,
) -> Tensor:
    selection = Selection(compressed.kv.entries, compressed.kv.ratio, compressed.indices) if compressed else None
    return _attend(dispatcher, q, kv, window, scoring, batch, staged, selection)


@KERNELS.register(ops.sparse_attention)
def sparse_attention(
    dispatcher: TritonDispatcher, q: Tensor, kv: ops.KV, indices: Tensor, scale: float, batch: ops.ForwardBatch
) -> Tensor:
    selection = Selection(kv.keys, 1, indices, is_all=True)
    return _attend(dispatcher, q, kv, ops.AttentionWindow(), ops.Scoring(scale), batch, None, selection)


def _attend(
    dispatcher: TritonDispatcher,
    q: Tensor,
    kv: ops.KV,
    window: ops.AttentionWindow,
    scoring: ops.Scoring,
    batch: ops.ForwardBatch,
    staged: ops.KV | None,
    compressed: Selection | None,
) -> Tensor:
    num_tokens, num_heads, key_dim = q.shape
    value_dim = kv.values.dim
    group = num_heads // kv.keys.num_heads
    main = max(MIN_BLOCK, previous_power_of_two(key_dim))
    block_v = max(MIN_BLOCK, next_power_of_two(value_dim))
    dtype = cache_operand_dtype(kv.keys, dispatcher.dtype)
    # In a graph the sequences are not known, and with an indexer each token has keys of its own.
    by_token = dispatcher.static or batch.max_query_len == 1 or bool(compressed and compressed.indices is not None)
    rows = group if by_token else next_power_of_two(group) * batch.max_query_len
    tiles = choose_tiles(
        dispatcher, kv, rows, dtype, scoring.key_bias is not None, isinstance(kv.keys, ops.PagedKVTensor)
    )
    block_h = min(tiles.block_m, next_power_of_two(group))
    block_t = 1 if by_token else tiles.block_m // block_h
    block_starts = find_block_starts(dispatcher, batch, block_t) if block_t > 1 else None
    token_blocks = num_tokens if block_starts is None else len(block_starts) - 1
    programs = token_blocks * kv.keys.num_heads * ceil_div(group, block_h)

    def source(kv: ops.KV) -> Source:
        shares = constants(V_IS_K=kv.values_in_keys and block_v == main)
        return Source(describe_cache(dispatcher, kv.keys), describe_cache(dispatcher, kv.values), **shares)

    entries = None
    if compressed:
        indices = compressed.indices
        sizes = constants(RATIO=compressed.ratio, TOP_K=0 if indices is None else indices.shape[1])
        entries = Compressed(source(ops.KV.from_keys(compressed.entries, value_dim)), indices, **sizes)
    shape = constants(
        KV_HEADS=kv.keys.num_heads,
        GROUP=group,
        BLOCK_H=block_h,
        BLOCK_M=tiles.block_m,
        BLOCK_N=tiles.block_n,
        MAIN=main,
        TAIL=max(MIN_BLOCK, next_power_of_two(key_dim - main)) if key_dim > main else 0,
        BLOCK_V=block_v,
        DTYPE=TRITON_DTYPES[dtype],
    )
    out = dispatcher.empty(q, num_tokens, num_heads, value_dim)
    splits = dispatcher.num_splits(programs, MAX_SPLITS)
    result = _result(dispatcher, out, splits)
    dispatcher.launch(
        attention_kernel,
        (programs, splits),
        strided(q),
        source(kv),
        source(staged) if staged else None,
        entries,
        _describe_scoring(scoring),
        Batch(batch.slots, batch.positions, block_starts, **constants(SLIDING=window.sliding, CHUNK=window.chunk)),
        result,
        Shape(**shape),
        HAS_STAGED=staged is not None,
        HAS_COMPRESSED=compressed is not None,
        ONLY_COMPRESSED=compressed is not None and compressed.is_all,
        num_warps=tiles.num_warps,
        num_stages=tiles.num_stages,
    )
    if splits > 1:
        block = min(128, block_v)
        grid = (num_tokens * num_heads, ceil_div(value_dim, block))
        dispatcher.launch(merge_kernel, grid, result, out, SPLITS=splits, BLOCK=block)
    return out


def find_block_starts(dispatcher: TritonDispatcher, batch: ops.ForwardBatch, block_t: int) -> Tensor:
    """Computed on the device, because a graph cannot copy from the host; and once for all the layers."""
    num_tokens = len(batch.slots)
    key = (block_starts_kernel.__name__, block_t, num_tokens)
    if key not in batch.shared:
        spans = [span.positions for span in batch.spans()]
        count = sum(ceil_div(span.stop, block_t) - span.start // block_t for span in spans)
        starts = dispatcher.empty(batch.slots, count + 1, dtype=torch.int32)
        dispatcher.launch(block_starts_kernel, (1,), batch.slots, batch.positions, starts, num_tokens, BLOCK_T=block_t)
        batch.shared[key] = starts
    return batch.shared[key]


def _describe_scoring(scoring: ops.Scoring) -> Scoring:
    bias = scoring.key_bias
    return Scoring(
        scoring.alibi_slopes,
        scoring.sinks,
        bias.values if bias else None,
        bias.inv_freq if bias else None,
        **constants(SCALE=scoring.scale, SOFTCAP=scoring.softcap or None),
    )


def _result(dispatcher: TritonDispatcher, out: Tensor, splits: int) -> Result:
    num_tokens, num_heads, dim = out.shape
    if splits == 1:
        return Result(out, None, None, **constants(DIM=dim))
    sums = dispatcher.empty(out, num_tokens, num_heads, splits, dim, dtype=torch.float32)
    largest = dispatcher.empty(out, num_tokens, num_heads, splits, dtype=torch.float32)
    return Result(sums, largest, torch.empty_like(largest), **constants(DIM=dim))
