"""RoPE. One kernel normalizes the query and key heads, rotates them, and writes keys and values to the cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher, constants
from lamina.backends.triton.kernels.layout import (
    Cache,
    Strided,
    describe_cache,
    load_rows,
    locate,
    row_starts,
    store_entries,
    store_rows,
    strided,
)
from lamina.backends.triton.kernels.numerics import rms_normalize
from lamina.utils.numbers import ceil_div, next_power_of_two

ELEMENTS_PER_PROGRAM = 1024


class Pairing(NamedTuple):
    """Which channels turn together. See `ops.Rotation`."""

    PAIRS: tl.constexpr
    INTERLEAVED: tl.constexpr
    OFFSET: tl.constexpr


class Heads(NamedTuple):
    """The queries or the keys, with the RMSNorm that comes before their rotation, if `EPS` is not None."""

    x: Strided
    norm_weight: tl.tensor | None
    EPS: tl.constexpr
    COUNT: tl.constexpr
    DIM: tl.constexpr


class Tokens(NamedTuple):
    slots: tl.tensor
    positions: tl.tensor
    IS_STAGING: tl.constexpr


@triton.jit
def pair_of(channels: tl.tensor, pairing: Pairing) -> tuple:
    """For each channel: its pair's number, whether it is the second of that pair, and whether it turns at all."""
    index = channels - pairing.OFFSET
    turns = (index >= 0) & (index < 2 * pairing.PAIRS)
    if pairing.INTERLEAVED:
        pairs = index // 2
        is_second = index % 2 == 1
    else:
        pairs = index % pairing.PAIRS
        is_second = index >= pairing.PAIRS
    return pairs, is_second, turns


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, pairing: Pairing) -> tl.tensor:
    """[heads, block], by the angle of each channel's pair, [block]."""
    channels = tl.arange(0, x.shape[1])
    _, is_second, turns = pair_of(channels, pairing)
    DISTANCE: tl.constexpr = 1 if pairing.INTERLEAVED else pairing.PAIRS
    others = tl.where(turns, tl.where(is_second, channels - DISTANCE, channels + DISTANCE), channels)
    other = tl.gather(x, tl.broadcast_to(others[None, :], x.shape), 1)
    return tl.where(turns[None, :], x * cos[None, :] + other * tl.where(is_second, sin, -sin)[None, :], x)


@triton.jit
def _prepared(
    source: Heads, cos_sin: tl.tensor, pairing: Pairing, token: tl.tensor, heads: tl.tensor, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """float32 [heads, BLOCK_D], normalized and rotated."""
    channels = tl.arange(0, BLOCK_D)
    x = load_rows(row_starts(source.x, token, heads), heads < source.COUNT, channels, source.DIM).to(tl.float32)
    if source.EPS is not None:
        x = rms_normalize(x, source.DIM, source.EPS)
    if source.norm_weight is not None:
        x *= tl.load(source.norm_weight + channels, channels < source.DIM, 0.0)[None, :]
    if cos_sin is not None:
        pairs, _, turns = pair_of(channels, pairing)
        cos = tl.load(cos_sin + token * 2 * pairing.PAIRS + pairs, turns, 1.0)
        sin = tl.load(cos_sin + (token * 2 + 1) * pairing.PAIRS + pairs, turns, 0.0)
        x = rotate(x, cos, sin, pairing)
    return x


@triton.jit
def is_overwritten(slots: tl.tensor, token: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """Whether a later token of the batch takes this one's place in a ring. The grid's first axis counts tokens."""
    later = token + capacity
    return tl.load(slots + later, later < tl.num_programs(0), -1) == tl.load(slots + token)


@triton.jit
def rope_store_kernel(
    q: Heads,
    k: Heads,
    v: Strided,
    cos_sin: tl.tensor,
    pairing: Pairing,
    out: tl.tensor,
    keys: Cache,
    values: Cache,
    tokens: Tokens,
    STORES: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: tokens, blocks of query heads and then of KV heads."""
    QUERY_BLOCKS: tl.constexpr = (q.COUNT + BLOCK_H - 1) // BLOCK_H
    token = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    if block < QUERY_BLOCKS:
        heads = block * BLOCK_H + tl.arange(0, BLOCK_H)
        rotated = _prepared(q, cos_sin, pairing, token, heads, BLOCK_D)
        store_rows(out + (token * q.COUNT + heads) * q.DIM, heads < q.COUNT, tl.arange(0, BLOCK_D), q.DIM, rotated)
    elif STORES:
        kv_heads = (block - QUERY_BLOCKS) * BLOCK_H + tl.arange(0, BLOCK_H)
        live = kv_heads < k.COUNT
        if tokens.IS_STAGING:
            outer = token * 0
            offset = token
        else:
            outer, offset = locate(keys, tl.load(tokens.slots + token), tl.load(tokens.positions + token), True)
            if keys.page_table is None:
                live &= ~is_overwritten(tokens.slots, token, keys.slot_size)
        store_entries(keys, outer, kv_heads, offset, live, _prepared(k, cos_sin, pairing, token, kv_heads, BLOCK_D))
        if v is not None:
            new_values = load_rows(row_starts(v, token, kv_heads), live, tl.arange(0, BLOCK_D), values.DIM)
            store_entries(values, outer, kv_heads, offset, live, new_values.to(tl.float32))


@triton.jit
def rope_angles_kernel(
    positions: tl.tensor,
    inv_freq: tl.tensor,
    out: tl.tensor,
    FREQUENCY_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    SIN_SCALE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    pairs = tl.arange(0, BLOCK)
    exist = pairs < PAIRS
    angles = tl.load(positions + token).to(tl.float32) * tl.load(
        inv_freq + token * FREQUENCY_STRIDE + pairs, exist, 0.0
    )
    tl.store(out + token * 2 * PAIRS + pairs, tl.cos(angles) * SCALE, exist)
    tl.store(out + (token * 2 + 1) * PAIRS + pairs, tl.sin(angles) * SIN_SCALE, exist)


@KERNELS.register(ops.rope_angles)
def rope_angles(
    dispatcher: TritonDispatcher, positions: Tensor, inv_freq: Tensor, scale: float, inverse: bool = False
) -> Tensor:
    pairs = inv_freq.shape[-1]
    out = dispatcher.empty(positions, len(positions), 2, pairs, dtype=torch.float32)
    dispatcher.launch(
        rope_angles_kernel,
        (len(positions),),
        positions,
        inv_freq.contiguous(),
        out,
        FREQUENCY_STRIDE=pairs if inv_freq.dim() == 2 else 0,
        SCALE=scale,
        SIN_SCALE=-scale if inverse else scale,
        PAIRS=pairs,
        BLOCK=next_power_of_two(pairs),
        num_warps=2,
    )
    return out


@KERNELS.register(ops.rope)
def rope(dispatcher: TritonDispatcher, x: Tensor, rotation: ops.Rotation | None) -> Tensor:
    return x if rotation is None else _launch(dispatcher, _heads(x), rotation)


@KERNELS.register(ops.rope_store)
@KERNELS.register(ops.norm_rope_store)
def rope_store(
    dispatcher: TritonDispatcher,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    rotation: ops.Rotation | None,
    kv: ops.KV,
    batch: ops.ForwardBatch,
    norms: ops.HeadNorms | None = None,
) -> Tensor:
    queries = _heads(q, norms.q_weight, norms.eps) if norms else _heads(q)
    keys = _heads(k, norms.k_weight, norms.eps) if norms else _heads(k)
    return _launch(dispatcher, queries, rotation, keys, v, kv, batch)


@KERNELS.register(ops.staging)
def staging(dispatcher: TritonDispatcher, like: ops.KV, tokens: int) -> ops.KV:
    return like.staging_buffer(tokens, like.keys.data.new_empty)


def _heads(x: Tensor, norm_weight: Tensor | None = None, eps: float | None = None) -> Heads:
    return Heads(strided(x), norm_weight, **constants(EPS=eps, COUNT=x.shape[1], DIM=x.shape[2]))


def _launch(
    dispatcher: TritonDispatcher,
    q: Heads,
    rotation: ops.Rotation | None,
    k: Heads | None = None,
    v: Tensor | None = None,
    kv: ops.KV | None = None,
    batch: ops.ForwardBatch | None = None,
) -> Tensor:
    num_tokens, num_heads, dim = q.x.data.shape
    out = dispatcher.empty(q.x.data, num_tokens, num_heads, dim)
    block_d = next_power_of_two(max(dim, 0 if v is None else v.shape[2]))
    block_h = min(next_power_of_two(num_heads), max(1, ELEMENTS_PER_PROGRAM // block_d))
    head_blocks = ceil_div(num_heads, block_h)
    cos_sin = None
    pairing = None
    if rotation:
        cos_sin = rotation.cos_sin.contiguous()
        pairing = Pairing(**constants(PAIRS=cos_sin.shape[2], INTERLEAVED=rotation.interleaved, OFFSET=rotation.offset))
    destination: tuple[object, ...] = (None, None, None)
    if kv and batch:
        head_blocks += ceil_div(kv.keys.num_heads, block_h)
        tokens = Tokens(batch.slots, batch.positions, **constants(IS_STAGING=kv.is_staging))
        destination = describe_cache(dispatcher, kv.keys), describe_cache(dispatcher, kv.values), tokens
    arguments = q, k, None if v is None else strided(v), cos_sin, pairing, out, *destination
    dispatcher.launch(
        rope_store_kernel,
        (num_tokens, head_blocks),
        *arguments,
        STORES=kv is not None,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
    )
    return out
