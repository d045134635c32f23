"""Activations and the KV cache as kernels address them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import TritonDispatcher, constants
from lamina.backends.triton.kernels.numerics import FP8_MAX, clamp, decode_fp8, encode_fp8, round_to_integer
from lamina.cache.base import PAGE_SIZE
from lamina.ops import kv_formats
from lamina.quant import base, int8
from lamina.quant.fp8 import FP8

FLOAT16_MAX = tl.constexpr(float(kv_formats.FLOAT16_MAX))
INT8_MAX = tl.constexpr(int8.INT8_MAX)
MIN_AMAX = tl.constexpr(base.MIN_AMAX)
MAX_AMAX = tl.constexpr(kv_formats.MAX_AMAX)


class Strided(NamedTuple):
    """[tokens, heads, channels], often a slice of a wider tensor. The channels are adjacent."""

    data: tl.tensor
    token_stride: int
    head_stride: int


def strided(x: Tensor) -> Strided:
    """From [tokens, channels] or [tokens, heads, channels]."""
    if x.stride(-1) != 1:
        x = x.contiguous()
    return Strided(x, x.stride(0), x.stride(1) if x.dim() == 3 else 0)


@triton.jit
def row_starts(x: Strided, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return x.data + tokens.to(tl.int64) * x.token_stride + heads * x.head_stride


@triton.jit
def load_rows(starts: tl.tensor, live: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[rows, channels], with zeros in the rows that are not live and the channels from `WIDTH` on."""
    return tl.load(starts[:, None] + channels[None, :], live[:, None] & (channels < WIDTH)[None, :], 0.0)


@triton.jit
def store_rows(starts: tl.tensor, live: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr, x: tl.tensor) -> None:
    tl.store(starts[:, None] + channels[None, :], x, live[:, None] & (channels < WIDTH)[None, :])


class Cache(NamedTuple):
    """An `ops.KVTensor`. The first dimension counts pages where there is a table, and otherwise rings."""

    data: tl.tensor
    scales: tl.tensor | None
    page_table: tl.tensor | None
    static_scale: float | None
    outer_stride: int
    head_stride: int
    entry_stride: int
    scales_outer_stride: int
    scales_head_stride: int
    slot_size: int  # the table's pages for a slot, or a ring's entries
    PAGE_SIZE: tl.constexpr
    DIM: tl.constexpr


def describe_cache(dispatcher: TritonDispatcher, cached: ops.KVTensor) -> Cache:
    data = dispatcher.fp8_codes(cached.data) if cached.data.dtype == FP8 else cached.data
    page_table = None
    page_size = PAGE_SIZE
    slot_size = cached.capacity
    if isinstance(cached, ops.PagedKVTensor):
        page_table = cached.page_table
        slot_size = page_table.shape[1]
        # A small cache has one short page for each slot. Its exact size would only make each one compile anew.
        page_size = cached.page_size if slot_size > 1 else max(PAGE_SIZE, cached.page_size)
    scales = cached.scales
    return Cache(
        data,
        scales,
        page_table,
        cached.static_scale,
        data.stride(0),
        data.stride(1),
        data.stride(2),
        0 if scales is None else scales.stride(0),
        0 if scales is None else scales.stride(1),
        slot_size,
        **constants(PAGE_SIZE=page_size, DIM=cached.dim),
    )


def cache_operand_dtype(cached: ops.KVTensor, activations: torch.dtype) -> torch.dtype:
    """In which the tensor cores multiply its entries. Weights times an 8-bit entry's scale would underflow float16."""
    if activations == torch.float32:
        return activations
    return torch.bfloat16 if cached.scales is not None else cached.data.dtype


@triton.jit
def locate(cache: Cache, slot: tl.tensor, positions: tl.tensor, live: tl.tensor) -> tuple:
    """As `KVTensor.locate`."""
    if cache.page_table is not None:
        outer = tl.load(cache.page_table + slot * cache.slot_size + positions // cache.PAGE_SIZE, live, 0)
        offsets = positions % cache.PAGE_SIZE
    else:
        outer = slot
        offsets = positions % cache.slot_size
    return outer.to(tl.int64), offsets


@triton.jit
def entry_starts(cache: Cache, outer: tl.tensor, heads: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return (
        cache.data
        + (outer * cache.outer_stride + heads.to(tl.int64) * cache.head_stride)
        + (offsets * cache.entry_stride)
    )


@triton.jit
def _scale_pointers(cache: Cache, outer: tl.tensor, heads: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return cache.scales + outer * cache.scales_outer_stride + heads * cache.scales_head_stride + offsets


@triton.jit
def load_scales(cache: Cache, outer: tl.tensor, head: tl.tensor, offsets: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(_scale_pointers(cache, outer, head, offsets), live, 0.0).to(tl.float32)


@triton.jit
def load_entries(
    starts: tl.tensor, live: tl.tensor, channels: tl.tensor, DIM: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Without their scales. Entries that are not live are never read: one that was never written may hold NaN."""
    codes = load_rows(starts, live, channels, DIM)
    if codes.dtype == tl.uint8 or codes.dtype == tl.float8e4nv:  # Straight to bfloat16 is a slow instruction.
        codes = decode_fp8(codes)
    return codes.to(DTYPE)


@triton.jit
def store_entries(
    cache: Cache, outer: tl.tensor, heads: tl.tensor, offset: tl.tensor, live: tl.tensor, x: tl.tensor
) -> None:
    """x is float32 [heads, block], with zeros beyond the cache's channels. It is encoded as `quantize_kv` does."""
    STORED: tl.constexpr = cache.data.dtype.element_ty
    if cache.scales is not None:
        MAX_CODE: tl.constexpr = INT8_MAX if tl.int8 == STORED else FP8_MAX
        scales = tl.div_rn(clamp(tl.max(tl.abs(x), 1), MIN_AMAX, MAX_AMAX), MAX_CODE)
        if cache.static_scale is not None:
            scales = tl.zeros_like(scales) + cache.static_scale
        has_nan = tl.max((x != x).to(tl.int32), 1) > 0
        scales = tl.where(has_nan, float("nan"), scales).to(cache.scales.dtype.element_ty)
        tl.store(_scale_pointers(cache, outer, heads, offset), scales, live)
        x = clamp(tl.div_rn(x, scales.to(tl.float32)[:, None]), -MAX_CODE, MAX_CODE)
        if tl.int8 == STORED:  # noqa: SIM108
            x = round_to_integer(x)
        else:
            x = encode_fp8(x).to(STORED, bitcast=True)
    elif tl.float16 == STORED:
        x = clamp(x, -FLOAT16_MAX, FLOAT16_MAX)
    store_rows(entry_starts(cache, outer, heads, offset), live, tl.arange(0, x.shape[1]), cache.DIM, x)
