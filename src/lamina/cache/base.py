"""What the engine asks of one layer's cache, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class CacheShape:
    """How much a cache can hold."""

    num_slots: int  # A slot holds one sequence.
    capacity: int  # tokens in a slot
    max_draft_tokens: int = 0  # So many of a step's tokens can always be truncated again, if they are rejected.

    def covers(self, other: "CacheShape") -> bool:
        return self.union(other) == self

    def union(self, other: "CacheShape") -> "CacheShape":
        return CacheShape(
            max(self.num_slots, other.num_slots),
            max(self.capacity, other.capacity),
            max(self.max_draft_tokens, other.max_draft_tokens),
        )


@dataclass(frozen=True)
class KVCalibration:
    """A layer's static fp8 scales; or, while those are being measured, an op each for its keys and its values."""

    key_scale: float | None = None
    value_scale: float | None = None
    observers: tuple[Callable[[Tensor], object], ...] = ()


class LayerSpec(ABC):
    """The cache that one model layer needs: its kind and its sizes. A spec is a hashable value."""

    has_keys = True
    can_roll_back = True  # False for a recurrent state, which cannot forget rejected drafts.

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @abstractmethod
    def allocate(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> "LayerCache": ...

    @abstractmethod
    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        """What a step must read or write for a sequence that has these positions in it."""

    def nbytes(self, shape: CacheShape, dtype: torch.dtype) -> int:
        return _nbytes(self, shape, dtype)


@lru_cache(maxsize=256)
def _nbytes(spec: LayerSpec, shape: CacheShape, dtype: torch.dtype) -> int:
    return spec.allocate(shape, dtype, torch.device("meta")).nbytes


class LayerCache(ABC):
    """One layer's memory for every slot. It keeps no lengths: a batch brings its own positions."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """All that it has allocated. The first dimension of each counts slots."""

    @abstractmethod
    def copy_slot(self, slot: int, source: "LayerCache", source_slot: int, written: int) -> None:
        """Copies a slot that has reached `written` tokens, from this layer or one of the same spec and format."""

    @abstractmethod
    def can_resume(self, length: int, written: int) -> bool:
        """Whether a slot that once reached `written` tokens still holds what a token at position `length` needs."""

    def calibrated(self, calibration: KVCalibration) -> "LayerCache":
        return self

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())
