"""Rotary position embedding (RoPE)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lamina import ops
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.cost import Layer
from lamina.layers.rope_scaling import ROPE_TYPES, Frequencies, RopeConfig


@ops.Op
def frequencies_by_length(rope_lengths: Tensor, frequencies: Frequencies) -> Tensor:
    """[tokens, pairs], for the RoPE types whose frequencies depend on the sequence's length."""
    long = frequencies.long_inv_freq
    assert long is not None
    assert frequencies.max_fixed_length
    rope_lengths = rope_lengths[:, None]
    if not isinstance(long, Tensor):
        long = long(rope_lengths)
    return torch.where(rope_lengths > frequencies.max_fixed_length, long, frequencies.inv_freq)


class Rope(Layer):
    """Layers share one, and it computes a batch's cosines and sines once."""

    def __init__(
        self, parameters: Mapping[str, Any], head_dim: int, max_positions: int, interleaved: bool = False
    ) -> None:
        super().__init__()
        rope_type = parameters.get("rope_type", "default")
        if rope_type not in ROPE_TYPES:
            raise UnsupportedModelError(f"the RoPE type {rope_type!r}")
        try:
            self.frequencies = ROPE_TYPES[rope_type](RopeConfig(parameters, head_dim, max_positions))
        except (KeyError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            problem = f"the config's {rope_type} RoPE parameters are incomplete or invalid: {error}"
            raise CheckpointError(problem) from None
        self.rotary_dim = 2 * len(self.frequencies.inv_freq)
        self.interleaved = interleaved
        self.check_fits(head_dim)

    @classmethod
    def full(
        cls, parameters: Mapping[str, Any], head_dim: int, max_positions: int, interleaved: bool = False
    ) -> "Rope":
        """For a family that rotates every channel."""
        rope = cls(parameters, head_dim, max_positions, interleaved)
        if rope.rotary_dim != head_dim:
            raise UnsupportedModelError("partial_rotary_factor")
        return rope

    def check_fits(self, head_dim: int) -> None:
        if not 0 < self.rotary_dim <= head_dim:
            raise CheckpointError(
                f"the config's RoPE turns {self.rotary_dim} channels, in pairs, of a head of {head_dim}"
            )

    def forward(self, batch: ops.ForwardBatch, offset: int = 0, inverse: bool = False) -> ops.Rotation:
        key = (self, inverse)
        if key not in batch.shared:
            frequencies = self.frequencies
            inv_freq = frequencies.inv_freq
            if frequencies.max_fixed_length:
                inv_freq = frequencies_by_length(batch.rope_lengths, frequencies)
            batch.shared[key] = ops.rope_angles(batch.positions, inv_freq, frequencies.attention_factor, inverse)
        return ops.Rotation(batch.shared[key], self.interleaved, offset)
