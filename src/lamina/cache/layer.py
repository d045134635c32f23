"""What the engine asks of a cache layer, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class CacheShape:
    """How much a cache can hold."""

    rows: int
    capacity: int  # tokens in a row
    rollback: int = 0  # Tokens that can always be cropped again after a step: rejected drafts.

    def covers(self, other: "CacheShape") -> bool:
        return self.rows >= other.rows and self.capacity >= other.capacity and self.rollback >= other.rollback

    def union(self, other: "CacheShape") -> "CacheShape":
        return CacheShape(
            max(self.rows, other.rows), max(self.capacity, other.capacity), max(self.rollback, other.rollback)
        )


@dataclass(frozen=True)
class Calibration:
    """A layer's measured scales; or, while those are being measured, ops that look at its keys and its values."""

    key_scale: float | None = None
    value_scale: float | None = None
    observers: tuple[Callable[[Tensor], object], ...] = ()


class LayerSpec(ABC):
    """The cache that one model layer needs: its kind and its sizes. A spec is a hashable value."""

    has_keys = True
    can_roll_back = True  # False for a state that sums up the past, and so cannot forget rejected drafts.

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @abstractmethod
    def allocate(self, extent: CacheShape, dtype: torch.dtype, device: torch.device) -> "LayerCache": ...

    @abstractmethod
    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        """What a step must read or write of a row in which it has these positions."""

    def nbytes(self, extent: CacheShape, dtype: torch.dtype) -> int:
        return _nbytes(self, extent, dtype)


@lru_cache(maxsize=256)
def _nbytes(spec: LayerSpec, extent: CacheShape, dtype: torch.dtype) -> int:
    return spec.allocate(extent, dtype, torch.device("meta")).nbytes


class LayerCache(ABC):
    """One layer's memory for every row. It keeps no lengths: a step brings its own positions."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """All that it has allocated."""

    @abstractmethod
    def copy_row(self, row: int, source: "LayerCache", source_row: int, written: int) -> None:
        """Takes over a row that has reached `written` tokens, from this layer or one of the same spec and format."""

    @abstractmethod
    def can_resume(self, length: int, written: int) -> bool:
        """Whether a row that once reached `written` tokens still holds what a token at position `length` needs."""

    def calibrated(self, calibration: Calibration) -> "LayerCache":
        return self

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())
