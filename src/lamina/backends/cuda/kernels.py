"""The ops that a GPU runs differently from their references."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lamina import ops
from lamina.backends.base import Backend
from lamina.backends.cuda import moe
from lamina.backends.dispatch import KernelTable
from lamina.backends.reference import static
from lamina.backends.reference.weight import RowMajorWeight
from lamina.ops.attention import attention_by_sequence
from lamina.ops.kv_formats import is_quantized
from lamina.ops.weight import WeightSpec
from lamina.quant import Unquantized
from lamina.quant.base import MIN_AMAX
from lamina.quant.fp8 import FP8, FP8_MAX, Fp8, to_fp8

_COMMON = KernelTable({ops.experts: moe.grouped_experts})


@dataclass(frozen=True)
class Fp8W8A8(Fp8):
    """fp8 weights whose activations are quantized too. An fp8 GEMM takes a scale for each row, not each group."""


class Fp8Weight(RowMajorWeight):
    """A weight in `Fp8W8A8`, as the tensor cores take it."""

    def __init__(self, spec: WeightSpec, block_elements: int) -> None:
        super().__init__(spec, block_elements, pad_to=16)  # cuBLAS needs both dimensions in multiples of 16.

    def scaled_matmul(self, x: Tensor) -> Tensor:
        """Quantizes each token to fp8 too. The scales come afterwards, because only some GPUs apply them by row."""
        weight = self.padded
        assert weight.scales is not None
        x = x.float()
        input_scales = self.input_scale or x.abs().amax(1, keepdim=True).clamp(min=MIN_AMAX) / FP8_MAX
        codes = to_fp8(functional.pad(x / input_scales, (0, weight.columns - self.in_features))).contiguous()
        one = x.new_ones(())
        y = torch._scaled_mm(codes, weight.codes.view(FP8).T, one, one, out_dtype=torch.float32)
        return (y * input_scales * weight.scales.T)[:, : self.out_features]


@_COMMON.register(ops.matmul)
def matmul(backend: Backend, x: Tensor, weight: ops.PackedWeight, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Fp8Weight):
        y = weight.scaled_matmul(x)
    elif isinstance(weight.scheme, Unquantized):
        y = x.to(weight.scheme.dtype) @ weight.dequantize(dtype=weight.scheme.dtype).T
    else:
        y = weight.matmul(x.to(backend.weight_dtype))
    y = y.to(backend.activation_dtype)
    return y if bias is None else y + bias


@_COMMON.register(ops.grouped_linear)
def grouped_linear(backend: Backend, x: Tensor, weight: ops.PackedWeight) -> Tensor:
    matrices = weight.dequantize(dtype=backend.weight_dtype).unflatten(0, (x.shape[1], -1))
    y = x.to(backend.weight_dtype).transpose(0, 1) @ matrices.mT
    return y.transpose(0, 1).contiguous().to(backend.activation_dtype)


@_COMMON.register(ops.norm)
def norm(
    backend: Backend,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    subtract_mean: bool,
    residual: Tensor | None = None,
) -> Tensor:
    normalize = functional.layer_norm if subtract_mean else functional.rms_norm
    y = normalize(x, [x.shape[-1]], weight, eps=eps)
    if bias is not None:
        y = y + bias
    return y if residual is None else y + residual


def rope_store(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    rotation: ops.Rotation | None,
    kv: ops.KV,
    batch: ops.ForwardBatch,
) -> Tensor:
    """One scatter serves every sequence, unless two tokens could land on one entry of a ring."""
    if kv.staged or batch.max_query_len > kv.keys.capacity:
        return NotImplemented
    return static.rope_store(backend, q, k, v, rotation, kv, batch)


def eager_attention(backend: Backend, q: Tensor, kv: ops.KV, *args: Any, **kwargs: Any) -> Tensor:
    # Not on cuDNN, which builds a plan for each new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        dtype = _sdpa_dtype(backend, kv)
        return attention_by_sequence(q, kv, *args, **kwargs, sdpa_dtype=dtype, repeat_kv_with_mask=True)


def graph_attention(backend: Backend, q: Tensor, kv: ops.KV, *args: Any, **kwargs: Any) -> Tensor:
    return static.attention(backend, q, kv, *args, **kwargs, sdpa_dtype=_sdpa_dtype(backend, kv))


def _sdpa_dtype(backend: Backend, kv: ops.KV) -> torch.dtype:
    cached = kv.keys.data.dtype
    if backend.weight_dtype == torch.float32 or is_quantized(cached):
        return backend.weight_dtype
    return cached


# For a step whose sequences the host knows, and for a padded one that serves any slots and positions.
EAGER_KERNELS = KernelTable(_COMMON | {ops.attention: eager_attention, ops.rope_store: rope_store})
GRAPH_KERNELS = KernelTable(static.STATIC_KERNELS | _COMMON | {ops.attention: graph_attention})
