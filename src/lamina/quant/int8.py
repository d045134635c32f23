"""Symmetric 8-bit integers, with a float32 scale for each group."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.quant.base import QuantizedTensor, Scheme, absmax_scales

INT8_MAX = 127.0


def to_int8(x: Tensor) -> Tensor:
    """The nearest codes. Large values saturate."""
    return x.clamp(-INT8_MAX, INT8_MAX).round().to(torch.int8)


@dataclass(frozen=True)
class Int8(Scheme):
    name = "int8"
    code_dtype = torch.int8

    def quantize(self, x: Tensor, scale: Tensor | None = None) -> QuantizedTensor:
        columns = x.shape[1]
        groups = self.split_groups(x.float())
        scales = absmax_scales(groups, INT8_MAX, scale)
        codes = to_int8(groups / scales[..., None]).flatten(1)[:, :columns]
        return QuantizedTensor(self, columns, codes, scales)


SCHEME = Int8(group_size=128)
