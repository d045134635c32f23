"""optimum-habana's scale methods. A stored value is x / scale."""

import math

import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor, ReadFloats, per_tensor_scale
from lamina.loader.calibration.quant_config import ScaleMethod
from lamina.quant.base import MIN_AMAX
from lamina.quant.fp8 import FP8_MAX, to_fp8

# The share of fp8's range that the measured amax gets. The rest is headroom for what was not seen.
ACTIVATION_BACKOFF = 0.25
WEIGHT_BACKOFF = 0.5
SEARCHED_FACTORS = 2.0 ** torch.arange(-3, 2)


def activation_scale(method: ScaleMethod, amax: float) -> float:
    scale = max(amax, MIN_AMAX) / (FP8_MAX * ACTIVATION_BACKOFF)
    return scale if method == "maxabs_arbitrary" else 2.0 ** math.ceil(math.log2(scale))


def weight_scales(method: ScaleMethod, matrix: LazyTensor) -> ReadFloats:
    if method == "act_maxabs_pow2_weights_pcs_opt_pow2":
        return lambda start, stop: _best_row_scales(matrix.read_floats(start, stop).float())
    return per_tensor_scale(lambda: _tensor_scale(method, matrix))


def _tensor_scale(method: ScaleMethod, matrix: LazyTensor) -> Tensor:
    if method == "unit_scale":
        return torch.ones(())
    scale = _scale_for(matrix.amax())
    if method == "maxabs_arbitrary":
        return scale
    if method != "maxabs_hw_opt_weight":
        return _next_power_of_two(scale)
    candidates = _next_power_of_two(scale) * SEARCHED_FACTORS
    errors = [_squared_errors(block.float(), candidates[None]).sum(0) for block in matrix.float_blocks()]
    return candidates[torch.stack(errors).sum(0).argmin()]


def _best_row_scales(block: Tensor) -> Tensor:
    candidates = _next_power_of_two(_scale_for(block.abs().amax(1, keepdim=True))) * SEARCHED_FACTORS
    return candidates.gather(1, _squared_errors(block, candidates).argmin(1, keepdim=True))


def _squared_errors(block: Tensor, candidates: Tensor) -> Tensor:  # [rows, candidates]
    errors = (to_fp8(block / scale).float() * scale - block for scale in candidates.split(1, dim=1))
    return torch.stack([error.square().sum(1) for error in errors], dim=1)


def _scale_for(amax: Tensor) -> Tensor:
    return amax.clamp(min=MIN_AMAX) / (FP8_MAX * WEIGHT_BACKOFF)


def _next_power_of_two(scale: Tensor) -> Tensor:
    return scale.log2().ceil().exp2()
