"""RoPE's frequencies, for every scaling type that transformers has."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Frequencies:
    inv_freq: Tensor  # [pairs], in radians per position
    attention_factor: float = 1.0  # multiplies the cosines and sines
    max_fixed_length: int | None = None  # A longer sequence than this uses `long_inv_freq`.
    # [pairs], or a function from lengths [tokens, 1] to [tokens, pairs]
    long_inv_freq: Tensor | Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class RopeConfig:
    parameters: Mapping[str, Any]  # a config's `rope_parameters`
    head_dim: int
    max_positions: int

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.parameters.get("partial_rotary_factor", 1.0))

    @property
    def original_length(self) -> int:
        return self.parameters["original_max_position_embeddings"]

    @property
    def factor(self) -> float:
        return self.parameters.get("factor") or self.max_positions / self.original_length

    def periods(self, theta: Tensor | None = None, dim: int | None = None) -> Tensor:
        """Positions per radian. In float32 like the training code: an error here grows with the position."""
        dim = dim or self.rotary_dim
        device = None if theta is None else theta.device
        exponents = torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim
        return (self.parameters["rope_theta"] if theta is None else theta) ** exponents


def _default(config: RopeConfig) -> Frequencies:
    return Frequencies(1 / config.periods())


def _linear(config: RopeConfig) -> Frequencies:
    return Frequencies(1 / config.periods() / config.parameters["factor"])


def _proportional(config: RopeConfig) -> Frequencies:
    inv_freq = 1 / config.periods(dim=config.head_dim) / config.parameters.get("factor", 1.0)
    inv_freq[config.rotary_dim // 2 :] = 0
    return Frequencies(inv_freq)


def _dynamic(config: RopeConfig) -> Frequencies:
    factor = config.parameters["factor"]
    power = config.rotary_dim / (config.rotary_dim - 2)

    def long_inv_freq(lengths: Tensor) -> Tensor:
        stretch = factor * lengths.float() / config.max_positions - (factor - 1)
        return 1 / config.periods(theta=config.parameters["rope_theta"] * stretch**power)

    return Frequencies(1 / config.periods(), max_fixed_length=config.max_positions, long_inv_freq=long_inv_freq)


def _longrope(config: RopeConfig) -> Frequencies:
    def inv_freq(factors: str) -> Tensor:
        return 1 / (torch.tensor(config.parameters[factors], dtype=torch.float32) * config.periods())

    short = inv_freq("short_factor")
    long = inv_freq("long_factor")
    attention_factor = config.parameters.get("attention_factor")
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(config.factor, 1)) / math.log(config.original_length))
    return Frequencies(short, attention_factor, config.original_length, long)


def _llama3(config: RopeConfig) -> Frequencies:
    inv_freq = 1 / config.periods()
    low = config.parameters["low_freq_factor"]
    high = config.parameters["high_freq_factor"]
    rotations = config.original_length * inv_freq / (2 * math.pi)  # within the original context
    unscaled_share = ((rotations - low) / (high - low)).clamp(0, 1)
    return Frequencies(torch.lerp(inv_freq / config.parameters["factor"], inv_freq, unscaled_share))


def yarn_mscale(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn(config: RopeConfig) -> Frequencies:
    parameters = config.parameters
    dim = config.rotary_dim

    def pair_with(rotations: float) -> float:
        """The index of the pair that rotates so many times within the original context."""
        return dim / 2 * math.log(config.original_length / (2 * math.pi * rotations), parameters["rope_theta"])

    first = pair_with(parameters.get("beta_fast") or 32)
    last = pair_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, dim - 1)
    scaled_share = ((torch.arange(dim // 2, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)
    inv_freq = torch.lerp(1 / config.periods(), 1 / (config.factor * config.periods()), scaled_share)

    attention_factor = parameters.get("attention_factor")
    mscale = parameters.get("mscale")
    mscale_all_dim = parameters.get("mscale_all_dim")
    if attention_factor is None and mscale and mscale_all_dim:
        attention_factor = yarn_mscale(config.factor, mscale) / yarn_mscale(config.factor, mscale_all_dim)
    elif attention_factor is None:
        attention_factor = yarn_mscale(config.factor)
    return Frequencies(inv_freq, attention_factor)


ROPE_TYPES: dict[str, Callable[[RopeConfig], Frequencies]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "longrope": _longrope,
    "llama3": _llama3,
    "yarn": _yarn,
}
