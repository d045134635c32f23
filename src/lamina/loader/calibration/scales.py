"""optimum-habana's scale methods. A stored value is x / scale."""

import math

import torch
from torch import Tensor

from lamina.checkpoint.formats import one_scale, peak_of
from lamina.checkpoint.lazy import LazyTensor
from lamina.loader.calibration.quant_config import ScaleMethod
from lamina.ops.kv_formats import FP8, LARGEST_CODE, SMALLEST_PEAK, to_codes

# The share of fp8's range that the measured peak gets. The rest is room for what was not seen.
ACTIVATION_BACKOFF, WEIGHT_BACKOFF = 0.25, 0.5
SEARCHED_FACTORS = 2.0 ** torch.arange(-3, 2)


def activation_scale(method: ScaleMethod, peak: float) -> float:
    scale = max(peak, SMALLEST_PEAK) / (LARGEST_CODE[FP8] * ACTIVATION_BACKOFF)
    return scale if method == "maxabs_arbitrary" else 2.0 ** math.ceil(math.log2(scale))


def weight_scales(method: ScaleMethod, rows: LazyTensor) -> LazyTensor:
    if method == "act_maxabs_pow2_weights_pcs_opt_pow2":
        return LazyTensor(rows.outputs, 1, lambda start, stop: _best_by_row(rows.read(start, stop).float()))

    def find() -> Tensor:
        if method == "unit_scale":
            return torch.ones(())
        scale = _base(peak_of(rows))
        if method != "maxabs_hw_opt_weight":
            return scale if method == "maxabs_arbitrary" else _power_of_two(scale)
        tried = _power_of_two(scale) * SEARCHED_FACTORS
        return tried[
            torch.stack([_errors(block.float(), tried[None]).sum(0) for block in rows.blocks()]).sum(0).argmin()
        ]

    return one_scale(rows, find)


def _best_by_row(block: Tensor) -> Tensor:
    tried = _power_of_two(_base(block.abs().amax(1, keepdim=True))) * SEARCHED_FACTORS
    return tried.gather(1, _errors(block, tried).argmin(1, keepdim=True))


def _errors(block: Tensor, tried: Tensor) -> Tensor:  # [rows, scales tried]
    misses = (to_codes(block / scale, FP8).float() * scale - block for scale in tried.split(1, dim=1))
    return torch.stack([miss.square().sum(1) for miss in misses], dim=1)


def _base(peak: Tensor) -> Tensor:
    return peak.clamp(min=SMALLEST_PEAK) / (LARGEST_CODE[FP8] * WEIGHT_BACKOFF)


def _power_of_two(scale: Tensor) -> Tensor:
    return scale.log2().ceil().exp2()
