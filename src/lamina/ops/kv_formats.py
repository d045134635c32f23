"""How KV cache entries are stored. An entry is one token of one head; in 8 bits, each has a scale of its own."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from lamina.errors import UsageError
from lamina.quant.base import MIN_AMAX
from lamina.quant.fp8 import FP8, FP8_MAX, to_fp8
from lamina.quant.int8 import INT8_MAX, to_int8

Default = TypeVar("Default")

KV_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": FP8,
    "int8": torch.int8,
}
SCALE_DTYPE = torch.bfloat16  # Codes are made with the rounded scale, so its low precision costs nothing.
MAX_CODE = {FP8: FP8_MAX, torch.int8: INT8_MAX}
MAX_AMAX = 1e18  # A larger amax is lowered to this, so that multiplying by a scale never overflows.
FLOAT16_MAX = 65504


def dtypes_by_layer(kv_dtype: str | Mapping[Any, str], layers: int, auto: Default) -> list[torch.dtype | Default]:
    """From a name, or from a mapping of layer indices and "default" to names."""
    names: Mapping[Any, str] = {"default": kv_dtype} if isinstance(kv_dtype, str) else kv_dtype
    for index in names:
        if isinstance(index, int) and index >= layers:
            raise UsageError(f"kv_dtype names layer {index}, but the layers run from 0 to {layers - 1}")
    default = names.get("default", "auto")
    return [KV_DTYPES.get(names.get(index, default), auto) for index in range(layers)]


def is_quantized(dtype: torch.dtype) -> bool:
    return dtype in MAX_CODE


def quantize_kv(x: Tensor, dtype: torch.dtype, static_scale: float | None = None) -> tuple[Tensor, Tensor | None]:
    """Codes [..., dim] and, in 8 bits, scales [..., 1]: `static_scale`, or each entry's own. Large values saturate."""
    if dtype == torch.float16:
        return x.float().clamp(-FLOAT16_MAX, FLOAT16_MAX).to(dtype), None
    if not is_quantized(dtype):
        return x.to(dtype), None
    x = x.float()
    scales = x.abs().amax(-1, keepdim=True).clamp(MIN_AMAX, MAX_AMAX) / MAX_CODE[dtype]
    if static_scale is not None:
        scales = torch.where(scales.isnan(), scales, static_scale)  # NaN must still reach the logits.
    scales = scales.to(SCALE_DTYPE)
    to_codes = to_fp8 if dtype == FP8 else to_int8
    return to_codes(x / scales), scales


def dequantize_kv(codes: Tensor, scales: Tensor | None) -> Tensor:
    return codes.float() if scales is None else codes.float() * scales


def indexable(codes: Tensor) -> Tensor:
    """The same memory in a dtype that every indexing op takes, which fp8 is not."""
    return codes.view(torch.int8) if codes.dtype == FP8 else codes
