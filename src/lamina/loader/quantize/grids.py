"""The values that a weight may be rounded to, in each format that can be saved."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina.checkpoint.quantized.config import integer_scheme
from lamina.ops.weight import BLOCK_ELEMENTS
from lamina.quant import Grouped, QuantizedTensor, Scheme, fp8, nvfp4
from lamina.quant.grouped import pack_nibbles
from lamina.utils.numbers import ceil_div, round_up

SHAPE_BYTES = 16
MIN_SCALE = 2**-24  # float16's smallest
# Each scale that is tried divides a group's range into this share of the steps that the codes have. Above 1, it clips.
STEP_SHARES = tuple(torch.linspace(0.95, 1.2, 11).tolist())


class Grid(ABC):
    scheme: Scheme

    @abstractmethod
    def fit(self, weight: Tensor, importance: Tensor) -> QuantizedTensor:
        """Chooses the scales and zero points, and rounds to nearest. `importance` weights each column's error."""

    @abstractmethod
    def nearest(self, values: Tensor) -> Tensor:
        """Rounds weights that have been divided by their scales, and had their zero points added."""

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """The codes of `nearest`'s results."""

    def nbytes(self, rows: int, columns: int) -> int:
        """In the file, at most."""
        layout = self.scheme.row_layout(columns)
        sizes = {name: length * dtype.itemsize for name, (length, dtype) in layout.items()}
        zero_bytes = sizes.pop("zeros", 0) * 4 * ceil_div(rows, 8)  # They are packed down the columns.
        sizes.pop("global_scales", None)
        return rows * (round_up(sizes.pop("codes"), 4) + sum(sizes.values())) + zero_bytes + SHAPE_BYTES


@dataclass(frozen=True)
class IntegerGrid(Grid):
    scheme: Grouped

    def fit(self, weight: Tensor, importance: Tensor) -> QuantizedTensor:
        blocks = weight.split(max(1, BLOCK_ELEMENTS // 8 // weight.shape[1]))
        return QuantizedTensor.combine_rows([self._fit_rows(block, importance) for block in blocks])

    def nearest(self, values: Tensor) -> Tensor:
        lowest = -self.scheme.fixed_zero
        return values.round().clamp_(lowest, lowest + 2**self.scheme.bits - 1)

    def encode(self, values: Tensor) -> Tensor:
        return self.scheme.pack_codes((values + self.scheme.fixed_zero).to(torch.uint8))

    def _fit_rows(self, weight: Tensor, importance: Tensor) -> QuantizedTensor:
        scheme = self.scheme
        groups = scheme.split_groups(weight)
        importance = scheme.split_groups(importance)
        low = groups.amin(-1, keepdim=True).clamp(max=0)
        high = groups.amax(-1, keepdim=True).clamp(min=0)
        steps = 2**scheme.bits - 1
        span = high - low if scheme.has_zeros else 2 * torch.maximum(high, -low)

        def grid(share: Tensor | float) -> tuple[Tensor, Tensor]:
            scales = (span / (steps * share)).clamp(min=MIN_SCALE).to(scheme.scale_dtype).float()
            if not scheme.has_zeros:
                return scales, torch.zeros_like(scales)
            return scales, (steps / 2 - (high + low) / 2 / scales).round().clamp(0, steps)

        def error(share: float) -> Tensor:
            scales, zeros = grid(share)
            scaled = torch.addcmul(zeros, groups, 1 / scales)
            return self.nearest(scaled).sub_(scaled).square_().mul_(importance).sum(-1, keepdim=True) * scales**2

        shares = STEP_SHARES if scheme.bits < 8 else (1.0,)  # In 8 bits, clipping loses more than finer steps gain.
        best = torch.stack([error(share) for share in shares], dim=-1).argmin(-1)
        scales, zeros = grid(torch.tensor(shares)[best])
        codes = self.encode(self.nearest(groups / scales + zeros).flatten(1))
        stored_zeros = zeros[..., 0].to(torch.uint8) if scheme.has_zeros else None
        return QuantizedTensor(scheme, weight.shape[1], codes, scales[..., 0].to(scheme.scale_dtype), stored_zeros)


@dataclass(frozen=True)
class Fp8Grid(Grid):
    scale_dtype: torch.dtype
    scheme = fp8.PER_ROW

    def fit(self, weight: Tensor, importance: Tensor) -> QuantizedTensor:
        scales = (weight.abs().amax(1, keepdim=True) / fp8.FP8_MAX).clamp(min=MIN_SCALE)
        return self.scheme.quantize(weight, scales.to(self.scale_dtype).float())

    def nearest(self, values: Tensor) -> Tensor:
        return fp8.to_fp8(values).float()

    def encode(self, values: Tensor) -> Tensor:
        return fp8.to_fp8(values).view(torch.uint8)


class Nvfp4Grid(Grid):
    scheme = nvfp4.SCHEME

    def fit(self, weight: Tensor, importance: Tensor) -> QuantizedTensor:
        # A power of two, because the file holds its reciprocal.
        scale = (weight.abs().max().clamp(min=MIN_SCALE) / nvfp4.GLOBAL_SCALE_RANGE).log2().ceil().exp2()
        blocks = weight.split(max(1, BLOCK_ELEMENTS // 8 // weight.shape[1]))
        return QuantizedTensor.combine_rows([self.scheme.quantize(rows, scale.repeat(len(rows), 1)) for rows in blocks])

    def nearest(self, values: Tensor) -> Tensor:
        return nvfp4.round_to_fp4(values.abs()).copysign(values)

    def encode(self, values: Tensor) -> Tensor:
        return pack_nibbles(nvfp4.fp4_codes(values))


@dataclass(frozen=True)
class Grids:
    """For one `--quant`."""

    usual: Grid
    experts: Grid
    wide: Grid  # for the head, for sensitive matrices, and for rows that are not whole groups

    @classmethod
    def named(cls, name: str, model_dtype: torch.dtype) -> "Grids":
        # transformers wants the scales in the model's dtype.
        int8 = IntegerGrid(integer_scheme(8, None, model_dtype, has_zeros=False))
        if name == "int4":
            symmetric = replace(int8.scheme, group_size=32, code="int4")
            # transformers does not read the zero points of experts.
            return cls(IntegerGrid(replace(symmetric, has_zeros=True)), IntegerGrid(symmetric), int8)
        usual = {"int8": int8, "fp8": Fp8Grid(model_dtype), "nvfp4": Nvfp4Grid()}[name]
        return cls(usual, usual, int8)
