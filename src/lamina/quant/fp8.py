"""8-bit floats (e4m3), with a float32 scale for each group or for each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.quant.base import QuantizedTensor, Scheme, absmax_scales

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def to_fp8(x: Tensor) -> Tensor:
    """The nearest e4m3 values. Large ones saturate."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


@dataclass(frozen=True)
class Fp8(Scheme):
    name = "fp8"

    def quantize(self, x: Tensor, scale: Tensor | None = None) -> QuantizedTensor:
        columns = x.shape[1]
        groups = self.split_groups(x.float())
        scales = absmax_scales(groups, FP8_MAX, scale)
        codes = to_fp8(groups / scales[..., None]).view(torch.uint8).flatten(1)[:, :columns]
        return QuantizedTensor(self, columns, codes, scales)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(FP8).float()


SCHEME = Fp8(group_size=128)
PER_ROW = Fp8(group_size=None)
