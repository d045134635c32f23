"""The cache of DeepSeek's sparse attention: MLA's latents, and the indexer's small key for each. Both are paged."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina.cache.attention import AttentionCache, AttentionSpec
from lamina.cache.base import CacheShape, KVCalibration, LayerCache, LayerSpec


@dataclass(frozen=True)
class IndexedSpec(LayerSpec):
    latents: AttentionSpec
    index_keys: AttentionSpec | None  # None in a layer that takes an earlier one's choice
    top_k: int

    @property
    def kind(self) -> str:
        return "indexed_latent"

    @property
    def is_paged(self) -> bool:
        return True

    def allocate(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> "IndexedCache":
        index_keys = self.index_keys.allocate(shape, dtype, device) if self.index_keys else None
        return IndexedCache(self.latents.allocate(shape, dtype, device), index_keys)

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        attended = min(positions.stop, len(positions) * self.top_k)
        total = self.latents.bytes_touched(range(attended), dtype)
        if self.index_keys:
            indexed = positions.stop if positions.stop > self.top_k else len(positions)
            total += self.index_keys.bytes_touched(range(indexed), dtype)
        return total


@dataclass(frozen=True)
class IndexedCache(LayerCache):
    latents: AttentionCache
    index_keys: AttentionCache | None

    def with_page_table(self, page_table: Tensor) -> "IndexedCache":
        index_keys = self.index_keys.with_page_table(page_table) if self.index_keys else None
        return IndexedCache(self.latents.with_page_table(page_table), index_keys)

    def calibrated(self, calibration: KVCalibration) -> "IndexedCache":
        return replace(self, latents=self.latents.calibrated(calibration))

    def tensors(self) -> list[Tensor]:
        return self.latents.tensors() + (self.index_keys.tensors() if self.index_keys else [])

    def copy_slot(self, slot: int, source: LayerCache, source_slot: int, written: int) -> None:
        """A slot has nothing of its own."""

    def can_resume(self, length: int, written: int) -> bool:
        return True
