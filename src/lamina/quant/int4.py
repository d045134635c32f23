"""4-bit integers, with a float16 scale and a 4-bit zero point for each group."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.quant.base import QuantizedTensor
from lamina.quant.grouped import Grouped, pack_nibbles
from lamina.utils.numbers import ceil_div

MAX_CODE = 15
SCALE_RANGE = (2**-24, torch.finfo(torch.float16).max)
# Each scale that is tried divides the group's range into so many steps. Clipping its ends often fits the rest better.
STEP_COUNTS = (14.25, 14.5, 14.75, 15.0, 15.25, 15.5, 15.75, 16.0, 16.25, 16.5)


@dataclass(frozen=True)
class Int4(Grouped):
    def quantize(self, x: Tensor, scale: Tensor | None = None) -> QuantizedTensor:
        columns = x.shape[1]
        groups = self.split_groups(x.float())
        low = groups.amin(-1, keepdim=True).clamp(max=0)
        high = groups.amax(-1, keepdim=True).clamp(min=0)
        wanted = _search_scales(groups, low, high) if scale is None else scale[..., None].expand_as(low)
        scales, zeros = _grid(wanted, low, high)
        nibbles = (_steps(groups, scales, zeros) + zeros).byte().flatten(1)
        codes = pack_nibbles(nibbles)[:, : ceil_div(columns, 2)]
        return QuantizedTensor(self, columns, codes, scales[..., 0].half(), zeros[..., 0].byte())


def _grid(wanted_scales: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scales as float16 holds them, and the zero points that center the codes on each group's range."""
    scales = wanted_scales.clamp(*SCALE_RANGE).half().float()
    return scales, (MAX_CODE / 2 - (high + low) / 2 / scales).round().clamp(0, MAX_CODE)


def _steps(groups: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """The codes less their zero points."""
    return (groups * (1 / scales)).clamp(-zeros, MAX_CODE - zeros).round()


def _search_scales(groups: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """From [rows, groups, 32] to the scales [rows, groups, 1] with the least squared error."""
    best = torch.zeros_like(low)
    least_error = torch.full_like(low, torch.inf)
    for count in STEP_COUNTS:
        scales, zeros = _grid((high - low) / count, low, high)
        error = (groups - _steps(groups, scales, zeros) * scales).square().sum(-1, keepdim=True)
        best = torch.where(error < least_error, scales, best)
        least_error = torch.minimum(error, least_error)
    return best


SCHEME = Int4(32, code="int4", scale_format="float16", has_zeros=True)
