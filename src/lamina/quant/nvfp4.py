"""NVFP4: 4-bit floats (e2m1), with an e4m3 scale for each 16 and a float32 scale for the whole tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.quant.base import QuantizedTensor, Scheme
from lamina.quant.fp8 import FP8, to_fp8
from lamina.utils.numbers import ceil_div

FP4_MAX = 6.0
FP4_SIGN_BIT = 8
# The scale codes that are tried, counted from the one nearest to amax / 6. That one is often not the best: a larger
# scale, which maps the amax to 4, can fit the rest of the group better.
SCALE_SHIFTS = range(-2, 7)
POSITIVE_FP8_CODES = (1, 126)  # the first and the last that are finite


@dataclass(frozen=True)
class Nvfp4(Scheme):
    name = "nvfp4"
    codes_per_element = 2
    scale_dtype = torch.uint8  # the bits of e4m3
    global_scale_range = FP4_MAX * 256  # e4m3 reaches 448, which leaves the scale search its room.

    def quantize(self, x: Tensor, scale: Tensor | None = None) -> QuantizedTensor:
        assert scale is not None, "nvfp4 needs the tensor's global scale"
        columns = x.shape[1]
        groups = self.split_groups(x.float() / scale)
        scales = self._search_scales(groups.abs())
        magnitudes = _round_to_fp4(groups.abs() * (1 / self.decode_scales(scales)))
        nibbles = (_fp4_code(magnitudes) + FP4_SIGN_BIT * groups.signbit()).byte().flatten(1)
        codes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        return QuantizedTensor(self, columns, codes[:, : ceil_div(columns, 2)], scales[..., 0], global_scales=scale)

    def decode(self, codes: Tensor) -> Tensor:
        # The table is computed on the device, because a CUDA graph cannot copy a list from the host.
        index = torch.arange(8, device=codes.device)
        magnitudes = torch.where(index < 4, index / 2, torch.where(index < 6, index - 2, 2 * index - 8))
        values = torch.cat([magnitudes, -magnitudes])  # 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives
        by_byte = torch.cartesian_prod(values, values).flip(1)  # [256, 2]: the low nibble's value, then the high's
        return by_byte.index_select(0, codes.flatten().int()).view(*codes.shape[:-1], -1)

    def decode_scales(self, scales: Tensor) -> Tensor:
        return scales.view(FP8).float()

    def _search_scales(self, magnitudes: Tensor) -> Tensor:
        """From [rows, groups, 16] to the scale codes [rows, groups, 1] with the least squared error."""
        nearest = to_fp8(magnitudes.amax(-1, keepdim=True) / FP4_MAX).view(torch.uint8)
        best = nearest
        least_error = torch.full_like(nearest, torch.inf, dtype=torch.float32)
        for shift in SCALE_SHIFTS:
            candidate = (nearest.int() + shift).clamp(*POSITIVE_FP8_CODES).byte()
            scale = self.decode_scales(candidate)
            rounded = _round_to_fp4(magnitudes * (1 / scale)) * scale
            error = (magnitudes - rounded).square().sum(-1, keepdim=True)
            best = torch.where(error < least_error, candidate, best)
            least_error = torch.minimum(error, least_error)
        return best


def _round_to_fp4(magnitudes: Tensor) -> Tensor:
    spacing = torch.where(magnitudes < 2, 0.5, torch.where(magnitudes < 4, 1.0, 2.0))
    return ((magnitudes / spacing).round() * spacing).clamp(max=FP4_MAX)


def _fp4_code(magnitudes: Tensor) -> Tensor:
    return torch.where(magnitudes < 2, magnitudes * 2, torch.where(magnitudes < 4, magnitudes + 2, magnitudes / 2 + 4))


SCHEME = Nvfp4(group_size=16)
