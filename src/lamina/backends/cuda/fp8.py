"""W8A8: fp8 weights times fp8 activations, on the tensor cores."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lamina.backends.reference.weight import RowMajorWeight
from lamina.ops.weight import WeightSpec
from lamina.quant.base import MIN_AMAX
from lamina.quant.fp8 import FP8, FP8_MAX, Fp8, to_fp8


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
        y = self.multiply_codes(codes, torch.float32)
        return (y * input_scales * weight.scales.T)[:, : self.out_features]

    def multiply_codes(self, codes: Tensor, out_dtype: torch.dtype) -> Tensor:
        """cuBLAS's product of fp8 [tokens, padded columns] and its own codes, without any scale."""
        one = codes.new_ones((), dtype=torch.float32)
        return torch._scaled_mm(codes, self.padded.codes.view(FP8).T, one, one, out_dtype=out_dtype)
