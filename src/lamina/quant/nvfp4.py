"""NVFP4: 4-bit floats (e2m1), with an e4m3 scale for each 16 and a float32 scale for the whole tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.quant.base import QuantizedTensor
from lamina.quant.fp8 import to_fp8
from lamina.quant.grouped import Grouped, pack_nibbles
from lamina.utils.numbers import ceil_div

FP4_MAX = 6.0
FP4_SIGN_BIT = 8
GLOBAL_SCALE_RANGE = FP4_MAX * 256  # e4m3 reaches 448, which leaves the scale search its room.
# The scale codes that are tried, counted from the one nearest to amax / 6. That one is often not the best: a larger
# scale, which maps the amax to 4, can fit the rest of the group better.
SCALE_SHIFTS = range(-2, 7)
POSITIVE_FP8_CODES = (1, 126)  # the first and the last that are finite


@dataclass(frozen=True)
class Nvfp4(Grouped):
    global_scale_range = GLOBAL_SCALE_RANGE

    def quantize(self, x: Tensor, scale: Tensor | None = None) -> QuantizedTensor:
        assert scale is not None, "nvfp4 needs the tensor's global scale"
        columns = x.shape[1]
        groups = self.split_groups(x.float() / scale)
        scales = self._search_scales(groups.abs())
        magnitudes = round_to_fp4(groups.abs() * (1 / self.decode_scales(scales)))
        nibbles = fp4_codes(magnitudes.copysign(groups)).flatten(1)
        codes = pack_nibbles(nibbles)[:, : ceil_div(columns, 2)]
        return QuantizedTensor(self, columns, codes, scales[..., 0], global_scales=scale)

    def _search_scales(self, magnitudes: Tensor) -> Tensor:
        """From [rows, groups, 16] to the scale codes [rows, groups, 1] with the least squared error."""
        nearest = to_fp8(magnitudes.amax(-1, keepdim=True) / FP4_MAX).view(torch.uint8)
        best = nearest
        least_error = torch.full_like(nearest, torch.inf, dtype=torch.float32)
        for shift in SCALE_SHIFTS:
            candidate = (nearest.int() + shift).clamp(*POSITIVE_FP8_CODES).byte()
            scale = self.decode_scales(candidate)
            rounded = round_to_fp4(magnitudes * (1 / scale)) * scale
            error = (magnitudes - rounded).square().sum(-1, keepdim=True)
            best = torch.where(error < least_error, candidate, best)
            least_error = torch.minimum(error, least_error)
        return best


def round_to_fp4(magnitudes: Tensor) -> Tensor:
    spacing = torch.where(magnitudes < 2, 0.5, torch.where(magnitudes < 4, 1.0, 2.0))
    return ((magnitudes / spacing).round() * spacing).clamp(max=FP4_MAX)


def fp4_codes(values: Tensor) -> Tensor:
    """Of values that e2m1 holds."""
    sizes = values.abs()
    unsigned = torch.where(sizes < 2, sizes * 2, torch.where(sizes < 4, sizes + 2, sizes / 2 + 4))
    return (unsigned + FP4_SIGN_BIT * values.signbit()).byte()


SCHEME = Nvfp4(16, code="fp4", scale_format="e4m3", has_global_scale=True)
