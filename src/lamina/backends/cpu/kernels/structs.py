"""The arguments that many kernels share, as their native structs (csrc/ops/core.h)."""

from typing import Any

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.bfloat12 import Bfloat12Panels
from lamina.backends.cpu.panels import K_BLOCK, PANEL_OUTPUTS
from lamina.backends.cpu.tape import Tape
from lamina.backends.cpu.weight import PanelWeight
from lamina.ops.kv_formats import KV_DTYPES, SCALE_DTYPE, is_quantized
from lamina.utils.numbers import round_up

KV_FORMATS = {dtype: name for name, dtype in KV_DTYPES.items()}
MAX_POSITION = 2**30


def weight_struct(tape: Tape, weight: PanelWeight) -> Any:
    return tape.struct(weight, _describe_weight)


def kv_struct(tape: Tape, cache: ops.KVTensor) -> Any:
    return tape.struct(cache, _describe_kv)


def heads_struct(tape: Tape, x: Tensor, tokens: int, heads: int, dim: int) -> Any:
    data = tape.address(x, tokens, heads, dim, strided=2)
    return native.lib.HeadsView(data=data, count=heads, dim=dim, token_stride=x.stride(0), head_stride=x.stride(1))


def batch_struct(tape: Tape, batch: ops.ForwardBatch, num_slots: int) -> Any:
    tokens = len(batch.slots)
    return native.lib.Batch(
        slots=tape.index_address(batch.slots, tokens, num_slots),
        positions=tape.index_address(batch.positions, tokens, MAX_POSITION),
        tokens=tokens,
    )


def _describe_weight(tape: Tape, weight: PanelWeight) -> Any:
    spec = weight.spec
    panel_bytes = weight.format.panel_bytes
    return native.lib.PackedWeight(
        panels=tape.address(weight.data, weight.num_panels, panel_bytes, dtype=torch.uint8),
        format=native.lib.Format[weight.format.name],
        out_features=weight.num_panels * PANEL_OUTPUTS,
        in_features=spec.columns,
        panel_bytes=panel_bytes,
        exceptions=weight.format.exceptions.ctypes.data if isinstance(weight.format, Bfloat12Panels) else 0,
        scaling=weight.format.scaling(),
        input_order=tape.address(spec.input_order, spec.num_matrices, spec.columns, dtype=torch.int32),
        input_factors=tape.address(weight.input_factors, round_up(weight.in_features, K_BLOCK)),
    )


def _describe_kv(tape: Tape, cache: ops.KVTensor) -> Any:
    pages, heads, page_size, dim = cache.data.shape
    stride = cache.data.stride(2)  # More than `dim` where the values are a part of the keys.
    page_stride, head_stride = (distance // stride for distance in cache.data.stride()[:2])  # in entries
    for tensor in cache.tensors():
        expected = (page_stride * tensor.stride(2), head_stride * tensor.stride(2))
        native.check(tensor.stride()[:2] == expected, "cache entries at even distances")
    native.check(is_quantized(cache.data.dtype) == (cache.scales is not None), "scales for 8-bit entries alone")
    page_table = cache.page_table if isinstance(cache, ops.PagedKVTensor) else None
    pages_per_slot = cache.capacity // page_size
    return native.lib.KVTensor(
        data=tape.address(cache.data, pages, heads, page_size, dim, dtype=cache.data.dtype, strided=3),
        scales=tape.address(cache.scales, pages, heads, page_size, 1, dtype=SCALE_DTYPE, strided=2),
        static_scale=cache.static_scale or 0.0,
        format=native.lib.Format[KV_FORMATS[cache.data.dtype]],
        heads=heads,
        capacity=cache.capacity,
        dim=dim,
        stride=stride,
        page_table=tape.address(page_table, cache.num_slots, pages_per_slot, dtype=torch.int32),
        pages=pages,
        page_size=page_size,
        pages_per_slot=pages_per_slot,
        page_stride=page_stride,
        head_stride=head_stride,
    )
