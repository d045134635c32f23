"""Codes of 4 to 8 bits with a scale for each group. Nearly every published format is one of these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.quant.base import GROUP_COMPONENTS, SUPER_GROUP_SIZE, QuantizedTensor, Scheme
from lamina.utils.numbers import ceil_div

# Integer codes are unsigned. "fp4" is e2m1, and "iq4" indexes llama.cpp's non-linear table.
Code = Literal["int4", "int5", "int6", "int8", "fp4", "iq4"]
# An "int8" scale is multiplied by a float16 super scale, as in llama.cpp's k-quants. e8m0 is 2^(bits - 127).
ScaleFormat = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0", "int8"]

SCALE_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.uint8,
    "e8m0": torch.uint8,
    "int8": torch.int8,
}
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, kw_only=True)
class Grouped(Scheme):
    """weight = (code - zero) * scale * global scale + min

    Integer codes have zero points, or mins, or neither: then their zero is the middle code. Codes of 4 bits lie two
    to a byte, and wider ones take a byte each.
    """

    code: Code
    scale_format: ScaleFormat  # of the mins too
    has_zeros: bool = False
    has_mins: bool = False
    has_global_scale: bool = False

    @property
    def name(self) -> str:
        if self.code == "fp4":
            return "nvfp4" if self.group_size == NVFP4.group_size else "mxfp4"
        return self.code

    @property
    def bits(self) -> int:
        return int(self.code[-1])

    @property
    def is_integer(self) -> bool:
        return self.code.startswith("int")

    @property
    def fixed_zero(self) -> int:
        is_symmetric = self.is_integer and not (self.has_zeros or self.has_mins)
        return 2 ** (self.bits - 1) if is_symmetric else 0

    @property
    def has_super_scales(self) -> bool:
        return self.scale_format == "int8"

    @property
    def codes_per_element(self) -> int:
        return 2 if self.bits == 4 else 1

    @property
    def scale_dtype(self) -> torch.dtype:
        return SCALE_DTYPES[self.scale_format]

    def row_layout(self, columns: int) -> dict[str, tuple[int, torch.dtype]]:
        layout = super().row_layout(columns)
        if self.has_zeros:
            layout["zeros"] = (self.num_groups(columns), torch.uint8)
        if self.has_mins:
            layout["mins"] = layout["scales"]
        if self.has_super_scales:
            layout["super_scales"] = (ceil_div(columns, SUPER_GROUP_SIZE), torch.float16)
        if self.has_super_scales and self.has_mins:
            layout["super_mins"] = layout["super_scales"]
        if self.has_global_scale:
            layout["global_scales"] = (1, torch.float32)
        return layout

    def pack_codes(self, codes: Tensor) -> Tensor:
        """From a uint8 for each code, [rows, columns], to what a `QuantizedTensor` holds."""
        return pack_nibbles(codes) if self.bits == 4 else codes

    def unpack_codes(self, codes: Tensor) -> Tensor:
        return unpack_nibbles(codes) if self.bits == 4 else codes

    def decode(self, codes: Tensor) -> Tensor:
        if self.is_integer:
            return self.unpack_codes(codes).float() - self.fixed_zero
        values = _fp4_values(codes.device) if self.code == "fp4" else _iq4_values(codes.device)
        by_byte = torch.cartesian_prod(values, values).flip(1)  # [256, 2]: the low nibble's value, then the high's
        return by_byte.index_select(0, codes.flatten().int()).view(*codes.shape[:-1], -1)

    def decode_scales(self, scales: Tensor) -> Tensor:
        if self.scale_format == "e4m3":
            return scales.view(torch.float8_e4m3fn).float()
        if self.scale_format == "e8m0":
            return (scales.int() << 23).view(torch.float32)  # 2^-127, which is subnormal, is read as 0.
        return scales.float()

    def with_float_scales(self) -> "Grouped":
        """Holds the same weights with nothing but a float32 scale, and a min if it needs one, for each group."""
        return Grouped(self.group_size, code=self.code, scale_format="float32", has_mins=self.is_integer)


NVFP4 = Grouped(16, code="fp4", scale_format="e4m3", has_global_scale=True)
MXFP4 = Grouped(32, code="fp4", scale_format="e8m0")


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """The first of each two goes in a byte's low bits."""
    if nibbles.shape[-1] % 2:
        nibbles = pad(nibbles, (0, 1))
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def common_scheme(schemes: Sequence[Scheme]) -> Scheme | None:
    """The narrowest that holds the codes of them all, if there is one. `widen` converts to it."""
    group_size = math.gcd(*(scheme.group_size or 0 for scheme in schemes)) or None
    grouped = [scheme for scheme in schemes if isinstance(scheme, Grouped)]
    if not grouped:
        return replace(schemes[0], group_size=group_size) if len({scheme.name for scheme in schemes}) == 1 else None
    if len(grouped) < len(schemes):
        return None
    variants = {replace(_plain(scheme), group_size=group_size) for scheme in grouped}
    if len(variants) == 1:
        return variants.pop()
    if len({scheme.code for scheme in grouped}) > 1 and not all(scheme.is_integer for scheme in grouped):
        return None
    return replace(max(grouped, key=lambda scheme: scheme.bits).with_float_scales(), group_size=group_size)


def widen(tensor: QuantizedTensor, scheme: Scheme) -> QuantizedTensor:
    """The same weights in a scheme from `common_scheme` or `with_float_scales`, or with smaller groups."""
    own = tensor.scheme
    parts = tensor.components
    if isinstance(own, Grouped) and isinstance(scheme, Grouped) and not _same_terms(own, scheme):
        scales, mins = tensor.scales_and_mins()
        parts = {"codes": scheme.pack_codes(own.unpack_codes(tensor.codes)[:, : tensor.columns]), "scales": scales}
        if scheme.has_mins:
            zeros = own.fixed_zero if tensor.zeros is None else tensor.zeros
            parts["mins"] = -scales * zeros if mins is None else mins
    if scheme.group_size != own.group_size:
        group_starts = torch.arange(0, tensor.columns, scheme.group_size or tensor.columns)
        own_groups = group_starts // (own.group_size or tensor.columns)
        for name in parts.keys() & GROUP_COMPONENTS:
            parts[name] = parts[name][:, own_groups]
    return QuantizedTensor(scheme, tensor.columns, **parts)


def _plain(scheme: Grouped) -> Grouped:
    """Without the subclass, which only adds a way to quantize."""
    return Grouped(**{field.name: getattr(scheme, field.name) for field in fields(Grouped)})


def _same_terms(first: Grouped, second: Grouped) -> bool:
    return replace(_plain(first), group_size=second.group_size) == _plain(second)


# The tables are computed on the device, because a CUDA graph cannot copy a list from the host.
def _fp4_values(device: torch.device) -> Tensor:
    index = torch.arange(8, device=device)
    magnitudes = torch.where(index < 4, index / 2, torch.where(index < 6, index - 2, 2 * index - 8))
    return torch.cat([magnitudes, -magnitudes])  # 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives


def _iq4_values(device: torch.device) -> Tensor:
    return torch.stack([torch.full((), float(value), device=device) for value in IQ4_VALUES])
