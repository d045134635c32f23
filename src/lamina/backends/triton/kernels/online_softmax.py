"""The inner loop of attention: a block of queries against a run of cache entries, with an online softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

from lamina.backends.triton.kernels.layout import Cache, entry_starts, load_entries, load_scales, locate
from lamina.backends.triton.kernels.numerics import INFINITY, tanh

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # the maximum of none. It is finite, so that a difference of two is not NaN.


class Source(NamedTuple):
    """Where entries are read. (Triton's tuples have a `values` of their own.)"""

    k: Cache
    v: Cache
    V_IS_K: tl.constexpr  # The tile of keys that is in hand serves as the values.


class Scoring(NamedTuple):
    """An `ops.Scoring`."""

    alibi_slopes: tl.tensor | None
    sinks: tl.tensor | None
    key_bias: tl.tensor | None
    key_bias_inv_freq: tl.tensor | None
    SCALE: tl.constexpr
    SOFTCAP: tl.constexpr


class Queries(NamedTuple):
    """A program's rows: some tokens of one sequence, by some of the heads that share a KV head.

    A block's size must be a power of two, so the channels come in two: 576 is 512 and a tail of 64.
    """

    main: tl.tensor
    tail: tl.tensor | None
    heads: tl.tensor
    kv_head: tl.tensor


class State(NamedTuple):
    """For each row, over the keys so far."""

    largest: tl.tensor  # score, in base 2
    total: tl.tensor  # of the weights, relative to that score's
    sums: tl.tensor  # of the weighted values


class Run(NamedTuple):
    """The keys numbered from `begin` to before `end`, of which each row sees those from `first` to `last`."""

    slot: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    first: tl.tensor
    last: tl.tensor
    shift: tl.tensor  # from a key's number to its position in the source
    indices: tl.tensor | None  # or else each key's position, where -1 is none


@triton.jit
def _rotated_key_bias(
    scoring: Scoring, kv_head: tl.tensor, positions: tl.tensor, channels: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """[keys, channels]."""
    exist = channels < DIM
    own = tl.load(scoring.key_bias + kv_head * DIM + channels, exist, 0.0)
    other = tl.load(scoring.key_bias + kv_head * DIM + (channels + DIM // 2) % DIM, exist, 0.0)
    angles = positions.to(tl.float32)[:, None] * tl.load(scoring.key_bias_inv_freq + channels % (DIM // 2))[None, :]
    return own[None, :] * tl.cos(angles) + tl.where(channels < DIM // 2, -other, other)[None, :] * tl.sin(angles)


@triton.jit
def _score(q: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.dot(q, tl.trans(keys.to(q.dtype)), input_precision="ieee")


@triton.jit
def attend(state: State, q: Queries, source: Source, scoring: Scoring, run: Run, BLOCK_N: tl.constexpr) -> State:
    """Adds this program's share of a run to the state. The grid's second axis splits each run."""
    largest, total, sums = state
    DTYPE: tl.constexpr = q.main.dtype
    MAIN: tl.constexpr = q.main.shape[1]
    TO_BASE_2: tl.constexpr = (scoring.SCALE if scoring.SOFTCAP is None else scoring.SOFTCAP) * LOG2_E
    main_channels = tl.arange(0, MAIN)
    first = tl.maximum(run.first, run.begin)
    last = tl.minimum(run.last, run.end - 1)
    all_see_from = tl.max(first, 0)  # Most blocks lie between these two, and need no mask.
    all_see_to = tl.min(last, 0)
    first_block = run.begin // BLOCK_N
    per_split = tl.cdiv(tl.cdiv(run.end, BLOCK_N) - first_block, tl.num_programs(1))
    first_block += tl.program_id(1) * per_split
    for block in range(first_block, tl.minimum(first_block + per_split, tl.cdiv(run.end, BLOCK_N))):
        numbers = block * BLOCK_N + tl.arange(0, BLOCK_N)
        live = (numbers >= run.begin) & (numbers < run.end)
        if run.indices is not None:
            positions = tl.load(run.indices + numbers, live, -1)
            live = positions >= 0
        else:
            positions = numbers + run.shift
        if run.indices is None and source.k.page_table is not None and source.k.PAGE_SIZE % BLOCK_N == 0:
            outer, offsets = locate(source.k, run.slot, block * BLOCK_N, True)  # The block lies in one page.
            offsets = tl.multiple_of(offsets, BLOCK_N) + tl.arange(0, BLOCK_N)
        else:
            outer, offsets = locate(source.k, run.slot, positions, live)

        key_starts = entry_starts(source.k, outer, q.kv_head, offsets)
        keys = load_entries(key_starts, live, main_channels, source.k.DIM, DTYPE)
        scores = _score(q.main, keys)
        if q.tail is not None:
            tail_channels = tl.arange(0, q.tail.shape[1]) + MAIN
            scores += _score(q.tail, load_entries(key_starts, live, tail_channels, source.k.DIM, DTYPE))
        if source.k.scales is not None:
            scores *= load_scales(source.k, outer, q.kv_head, offsets, live)[None, :]
        if scoring.key_bias is not None:
            scores += _score(q.main, _rotated_key_bias(scoring, q.kv_head, numbers, main_channels, source.k.DIM))
            if q.tail is not None:
                scores += _score(q.tail, _rotated_key_bias(scoring, q.kv_head, numbers, tail_channels, source.k.DIM))
        if scoring.alibi_slopes is not None:
            slopes = _to_bfloat16(tl.load(scoring.alibi_slopes + q.heads))
            scores += _to_bfloat16(slopes[:, None] * _to_bfloat16(numbers.to(tl.float32))[None, :])
        if scoring.SOFTCAP is not None:
            scores = tanh(scores * (scoring.SCALE / scoring.SOFTCAP))
        if run.indices is not None:
            scores = tl.where(live[None, :], scores, -INFINITY)
        elif (block * BLOCK_N < all_see_from) | (block * BLOCK_N + BLOCK_N - 1 > all_see_to):
            visible = (numbers[None, :] >= first[:, None]) & (numbers[None, :] <= last[:, None])
            scores = tl.where(visible, scores, -INFINITY)

        new_largest = tl.maximum(largest, tl.max(scores, 1) * TO_BASE_2)
        correction = tl.exp2(largest - new_largest)
        weights = tl.exp2(scores * TO_BASE_2 - new_largest[:, None])
        total = total * correction + tl.sum(weights, 1)
        largest = new_largest
        if source.V_IS_K:
            values = keys
        else:
            value_starts = entry_starts(source.v, outer, q.kv_head, offsets)
            values = load_entries(value_starts, live, tl.arange(0, sums.shape[1]), source.v.DIM, DTYPE)
        if source.v.scales is not None:
            weights *= load_scales(source.v, outer, q.kv_head, offsets, live)[None, :]
        sums = tl.dot(weights.to(DTYPE), values, sums * correction[:, None], input_precision="ieee")
    return State(largest, total, sums)


@triton.jit
def _to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16).to(tl.float32)
