"""The ops that a GPU runs differently from their references."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lamina import ops
from lamina.backends.base import Backend
from lamina.backends.cuda import moe
from lamina.backends.cuda.fp8 import Fp8Weight
from lamina.backends.dispatch import KernelTable
from lamina.backends.reference import static
from lamina.ops.attention import attention_by_sequence
from lamina.ops.kv_formats import is_quantized
from lamina.quant import Unquantized

_COMMON = KernelTable({ops.experts: moe.grouped_experts})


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
    if weight is not None and weight.dim() > 1:
        return NotImplemented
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
    if kv.is_staging or batch.max_query_len > kv.keys.capacity:
        return NotImplemented
    return static.rope_store(backend, q, k, v, rotation, kv, batch)


def dynamic_attention(backend: Backend, q: Tensor, kv: ops.KV, *args: Any, **kwargs: Any) -> Tensor:
    # Not on cuDNN, which builds a plan for each new length.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        dtype = _sdpa_dtype(backend, kv)
        return attention_by_sequence(q, kv, *args, **kwargs, sdpa_dtype=dtype, repeat_kv_with_mask=True)


def static_attention(backend: Backend, q: Tensor, kv: ops.KV, *args: Any, **kwargs: Any) -> Tensor:
    return static.attention(backend, q, kv, *args, **kwargs, sdpa_dtype=_sdpa_dtype(backend, kv))


def _sdpa_dtype(backend: Backend, kv: ops.KV) -> torch.dtype:
    cached = kv.keys.data.dtype
    if backend.weight_dtype == torch.float32 or is_quantized(cached):
        return backend.weight_dtype
    return cached


# For a step whose sequences the host knows, and for a padded one that serves any slots and positions.
DYNAMIC_KERNELS = KernelTable(_COMMON | {ops.attention: dynamic_attention, ops.rope_store: rope_store})
STATIC_KERNELS = KernelTable(static.STATIC_KERNELS | _COMMON | {ops.attention: static_attention})
