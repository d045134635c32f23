"""What the engine asks of one layer's cache, whatever its kind."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from lamina.utils.numbers import ceil_div

PAGE_SIZE = 64  # tokens


def pages_for(num_tokens: int) -> int:
    return ceil_div(num_tokens, PAGE_SIZE)


@dataclass(frozen=True)
class CacheShape:
    """How much a cache can hold."""

    num_slots: int  # A slot holds one sequence.
    capacity: int  # tokens in a slot
    max_draft_tokens: int = 0  # So many of a step's tokens can always be truncated again, if they are rejected.
    max_pages: int = sys.maxsize  # With fewer than would fill every slot, the slots share them.

    @property
    def page_size(self) -> int:
        return min(PAGE_SIZE, self.capacity)

    @property
    def pages_per_slot(self) -> int:
        return pages_for(self.capacity)

    @property
    def num_pages(self) -> int:
        return min(self.max_pages, self.num_slots * self.pages_per_slot)

    def covers(self, other: "CacheShape") -> bool:
        return self.union(other)._sizes == self._sizes

    def union(self, other: "CacheShape") -> "CacheShape":
        return CacheShape(*map(max, self._sizes, other._sizes))

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        return self.num_slots, self.capacity, self.max_draft_tokens, self.num_pages


@dataclass(frozen=True)
class KVCalibration:
    """A layer's static fp8 scales; or, while those are being measured, an op each for its keys and its values."""

    key_scale: float | None = None
    value_scale: float | None = None
    observers: tuple[Callable[[Tensor], object], ...] = ()


class LayerSpec(ABC):
    """The cache that one model layer needs: its kind and its sizes. A spec is a hashable value."""

    has_keys = True
    is_recurrent = False  # Its cache can take back no token but the drafts that it was shaped for.
    can_roll_back = True  # Off: not even those.

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @property
    def is_paged(self) -> bool:
        """Otherwise each slot has a ring or a state of its own."""
        return False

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
        """All that it has allocated. The first dimension of each counts pages or slots."""

    @abstractmethod
    def copy_slot(self, slot: int, source: "LayerCache", source_slot: int, written: int) -> None:
        """Copies a slot that has reached `written` tokens, from this layer or one of the same spec and format."""

    @abstractmethod
    def can_resume(self, length: int, written: int) -> bool:
        """Whether a slot that once reached `written` tokens still holds what a token at position `length` needs."""

    def with_page_table(self, page_table: Tensor) -> "LayerCache":
        return self

    def calibrated(self, calibration: KVCalibration) -> "LayerCache":
        return self

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())
