"""How cache entries are stored. An 8-bit entry, one token of one head, has a bfloat16 scale of its own."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from lamina.errors import UsageError

Default = TypeVar("Default")

FP8 = torch.float8_e4m3fn
SCALE_DTYPE = torch.bfloat16  # Codes are made with the rounded scale, so its precision costs nothing.
KV_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp8": FP8,
    "int8": torch.int8,
}
LARGEST_CODE = {FP8: 448.0, torch.int8: 127.0}
# An entry's peak is held between these, so that its scale is never zero, and no product with it overflows.
SMALLEST_PEAK, LARGEST_PEAK = 1e-18, 1e18


def dtypes_by_layer(kv_dtype: str | Mapping[Any, str], layers: int, auto: Default) -> list[torch.dtype | Default]:
    """From a name, or from a mapping of layer indices and "default" to names."""
    names: Mapping[Any, str] = {"default": kv_dtype} if isinstance(kv_dtype, str) else kv_dtype
    for index in names:
        if isinstance(index, int) and index >= layers:
            raise UsageError(f"kv_dtype names layer {index}, but the layers run from 0 to {layers - 1}")
    return [KV_DTYPES.get(names.get(index, names.get("default", "auto")), auto) for index in range(layers)]


def is_scaled(dtype: torch.dtype) -> bool:
    return dtype in LARGEST_CODE


def encode(x: Tensor, dtype: torch.dtype, scale: float | None = None) -> tuple[Tensor, Tensor | None]:
    """Codes [..., dim] and, in 8 bits, scales [..., 1]: `scale`, or else each entry's best. Large values saturate."""
    if not is_scaled(dtype):
        return (x.float().clamp(-65504, 65504) if dtype == torch.float16 else x).to(dtype), None
    x, largest = x.float(), LARGEST_CODE[dtype]
    scales = x.abs().amax(-1, keepdim=True).clamp(SMALLEST_PEAK, LARGEST_PEAK) / largest
    if scale is not None:
        scales = torch.where(scales.isnan(), scales, scale)  # A broken model stays visibly broken.
    scales = scales.to(SCALE_DTYPE)
    return to_codes(x / scales, dtype), scales


def to_codes(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest 8-bit codes."""
    x = x.clamp(-LARGEST_CODE[dtype], LARGEST_CODE[dtype])
    return (x if dtype == FP8 else x.round()).to(dtype)


def decode(codes: Tensor, scales: Tensor | None) -> Tensor:
    return codes.float() if scales is None else codes.float() * scales


def indexable(codes: Tensor) -> Tensor:
    """The same memory in a dtype that every indexing op takes, which fp8 is not."""
    return codes.view(torch.int8) if codes.dtype == FP8 else codes
