"""The cache of a transformers layer that keeps a state of its own, such as a convolution's or a recurrence's."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lamina.cache.base import CacheShape, LayerCache, LayerSpec
from lamina.utils.memory import tensors_in


@dataclass(frozen=True)
class StateSpec(LayerSpec):
    slot_bytes: int
    token_bytes: int = 0  # for a state that also grows with its sequence

    has_keys = False
    is_recurrent = True
    can_roll_back = False

    @property
    def kind(self) -> str:
        return "state"

    def allocate(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> "StateCache":
        return StateCache([None] * shape.num_slots, self.nbytes(shape, dtype))

    def nbytes(self, shape: CacheShape, dtype: torch.dtype) -> int:
        return shape.num_slots * (self.slot_bytes + shape.capacity * self.token_bytes)

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        return self.slot_bytes + positions.stop * self.token_bytes


@dataclass(frozen=True)
class StateCache(LayerCache):
    states: list[Any]  # An object for each slot. A step from position 0 replaces it.
    bytes_when_full: int

    @property
    def nbytes(self) -> int:
        return self.bytes_when_full

    def tensors(self) -> list[Tensor]:
        return list(tensors_in(self.states))

    def copy_slot(self, slot: int, source: LayerCache, source_slot: int, written: int) -> None:
        assert isinstance(source, StateCache)
        self.states[slot] = copy.deepcopy(source.states[source_slot])

    def can_resume(self, length: int, written: int) -> bool:
        return length == written
