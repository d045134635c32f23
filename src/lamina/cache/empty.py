"""For a layer that stores nothing: an MLP by itself, or attention over an earlier layer's keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.cache.base import CacheShape, LayerCache, LayerSpec


@dataclass(frozen=True)
class EmptySpec(LayerSpec):
    reads: LayerSpec | None = None  # the earlier layer's

    has_keys = False

    @property
    def kind(self) -> str:
        return "none"

    @property
    def is_paged(self) -> bool:
        return True

    def allocate(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> "EmptyCache":
        return EmptyCache()

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        return self.reads.bytes_touched(positions, dtype) if self.reads else 0


class EmptyCache(LayerCache):
    def tensors(self) -> list[Tensor]:
        return []

    def copy_slot(self, slot: int, source: LayerCache, source_slot: int, written: int) -> None:
        pass

    def can_resume(self, length: int, written: int) -> bool:
        return True
