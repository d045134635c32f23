"""The cache of a layer that keeps a state of its own, such as a convolution's or a recurrence's."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lamina.cache.layer import CacheShape, LayerCache, LayerSpec


@dataclass(frozen=True)
class StateSpec(LayerSpec):
    row_bytes: int
    token_bytes: int = 0  # for a state that also grows with its row
    has_keys = can_roll_back = False

    @property
    def kind(self) -> str:
        return "state"

    def allocate(self, extent: CacheShape, dtype: torch.dtype, device: torch.device) -> "StateCache":
        return StateCache([None] * extent.rows, self.nbytes(extent, dtype))

    def nbytes(self, extent: CacheShape, dtype: torch.dtype) -> int:
        return extent.rows * (self.row_bytes + extent.capacity * self.token_bytes)

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        return self.row_bytes + positions.stop * self.token_bytes


@dataclass(frozen=True)
class StateCache(LayerCache):
    states: list[Any]  # An object for each row. A step from position 0 replaces it.
    full_bytes: int

    @property
    def nbytes(self) -> int:
        return self.full_bytes

    def tensors(self) -> list[Tensor]:
        return list(tensors_in(self.states))

    def copy_row(self, row: int, source: LayerCache, source_row: int, written: int) -> None:
        assert isinstance(source, StateCache)
        self.states[row] = copy.deepcopy(source.states[source_row])

    def can_resume(self, length: int, written: int) -> bool:
        return length == written


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dict__"):
        yield from tensors_in(vars(value))
