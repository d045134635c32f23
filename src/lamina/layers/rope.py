"""RoPE's frequencies, for every scaling type that transformers has."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lamina import ops
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.cost import Layer
from lamina.ops.dispatch import Op


@dataclass(frozen=True)
class Frequencies:
    fixed: Tensor  # [pairs], in radians per position
    scale: float = 1.0  # multiplies the cosines and sines
    valid_length: int | None = None  # A longer sequence than this uses `beyond`.
    beyond: Tensor | Callable[[Tensor], Tensor] | None = None  # [pairs], or from lengths [tokens, 1] to [tokens, pairs]


@Op
def frequencies_by_length(lengths: Tensor, frequencies: Frequencies) -> Tensor:
    assert frequencies.beyond is not None
    assert frequencies.valid_length
    lengths = lengths[:, None]
    beyond = frequencies.beyond if isinstance(frequencies.beyond, Tensor) else frequencies.beyond(lengths)
    return torch.where(lengths > frequencies.valid_length, beyond, frequencies.fixed)


class Rope(Layer):
    """Layers share one, and it computes a step's angles once."""

    def __init__(
        self, parameters: Mapping[str, Any], head_dim: int, max_positions: int, interleaved: bool = False
    ) -> None:
        super().__init__()
        kind = parameters.get("rope_type", "default")
        if kind not in SCALINGS:
            raise UnsupportedModelError(f"the RoPE type {kind!r}")
        try:
            self.frequencies = SCALINGS[kind](_Settings(parameters, head_dim, max_positions))
        except (KeyError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            raise CheckpointError(f"the config's {kind} RoPE parameters are incomplete or invalid: {error}") from None
        self.dim, self.interleaved = 2 * len(self.frequencies.fixed), interleaved  # the channels that turn
        self.check_fits(head_dim)

    @classmethod
    def whole(
        cls, parameters: Mapping[str, Any], head_dim: int, max_positions: int, interleaved: bool = False
    ) -> "Rope":
        """For a family that turns every channel."""
        rope = cls(parameters, head_dim, max_positions, interleaved)
        if rope.dim != head_dim:
            raise UnsupportedModelError("partial_rotary_factor")
        return rope

    def check_fits(self, head_dim: int) -> None:
        if not 0 < self.dim <= head_dim:
            raise CheckpointError(f"the config's RoPE turns {self.dim} channels, in pairs, of a head of {head_dim}")

    def forward(self, step: ops.ForwardBatch, offset: int = 0, backwards: bool = False) -> ops.Rotation:
        if (self, backwards) not in step.shared:
            own = self.frequencies
            frequencies = frequencies_by_length(step.lengths, own) if own.valid_length else own.fixed
            step.shared[self, backwards] = ops.rope_angles(step.positions, frequencies, own.scale, backwards)
        return ops.Rotation(step.shared[self, backwards], self.interleaved, offset)


@dataclass(frozen=True)
class _Settings:
    given: Mapping[str, Any]
    head_dim: int
    max_positions: int

    @property
    def dim(self) -> int:
        return int(self.head_dim * self.given.get("partial_rotary_factor", 1.0))

    @property
    def original_length(self) -> int:
        return self.given["original_max_position_embeddings"]

    @property
    def factor(self) -> float:
        return self.given.get("factor") or self.max_positions / self.original_length

    def periods(self, theta: Tensor | None = None, dim: int | None = None) -> Tensor:
        """Positions per radian. In float32 like the training code: an error here grows with the position."""
        dim = dim or self.dim
        exponents = torch.arange(0, dim, 2, dtype=torch.float32, device=None if theta is None else theta.device) / dim
        return (self.given["rope_theta"] if theta is None else theta) ** exponents


def _default(s: _Settings) -> Frequencies:
    return Frequencies(1 / s.periods())


def _linear(s: _Settings) -> Frequencies:
    return Frequencies(1 / s.periods() / s.given["factor"])


def _proportional(s: _Settings) -> Frequencies:
    frequencies = 1 / s.periods(dim=s.head_dim) / s.given.get("factor", 1.0)
    frequencies[s.dim // 2 :] = 0
    return Frequencies(frequencies)


def _dynamic(s: _Settings) -> Frequencies:
    factor, power = s.given["factor"], s.dim / (s.dim - 2)

    def beyond(lengths: Tensor) -> Tensor:
        stretch = factor * lengths.float() / s.max_positions - (factor - 1)
        return 1 / s.periods(theta=s.given["rope_theta"] * stretch**power)

    return Frequencies(1 / s.periods(), valid_length=s.max_positions, beyond=beyond)


def _longrope(s: _Settings) -> Frequencies:
    short, long = (1 / (torch.tensor(s.given[key]).float() * s.periods()) for key in ("short_factor", "long_factor"))
    scale = s.given.get("attention_factor")
    if scale is None:
        scale = math.sqrt(1 + math.log(max(s.factor, 1)) / math.log(s.original_length))
    return Frequencies(short, scale, valid_length=s.original_length, beyond=long)


def _llama3(s: _Settings) -> Frequencies:
    frequencies, low, high = 1 / s.periods(), s.given["low_freq_factor"], s.given["high_freq_factor"]
    turns = s.original_length * frequencies / (2 * math.pi)  # within the original context
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return Frequencies(torch.lerp(frequencies / s.given["factor"], frequencies, kept))


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn(s: _Settings) -> Frequencies:
    def pair_that_turns(times: float) -> float:  # within the original context
        return s.dim / 2 * math.log(s.original_length / (2 * math.pi * times), s.given["rope_theta"])

    first, last = pair_that_turns(s.given.get("beta_fast") or 32), pair_that_turns(s.given.get("beta_slow") or 1)
    if s.given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, s.dim - 1)
    slowed = ((torch.arange(s.dim // 2, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(0, 1)

    scale, mscale, mscale_all = (s.given.get(key) for key in ("attention_factor", "mscale", "mscale_all_dim"))
    if scale is None and mscale and mscale_all:
        scale = yarn_gain(s.factor, mscale) / yarn_gain(s.factor, mscale_all)
    elif scale is None:
        scale = yarn_gain(s.factor)
    return Frequencies(torch.lerp(1 / s.periods(), 1 / (s.factor * s.periods()), slowed), scale)


SCALINGS: dict[str, Callable[[_Settings], Frequencies]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "longrope": _longrope,
    "llama3": _llama3,
    "yarn": _yarn,
}
