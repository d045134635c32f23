"""The cache of a compressed attention layer: a sliding window, and pools that sum up everything before it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina import ops
from lamina.cache.attention import AttentionCache, AttentionSpec
from lamina.cache.layer import CacheShape, Calibration, LayerCache, LayerSpec


@dataclass(frozen=True)
class CompressedSpec(LayerSpec):
    """Heavily compressed, with one pool; or compressed-sparse, with a second for the indexer's keys."""

    window: AttentionSpec
    rate: int
    index_dim: int | None = None
    top_k: int | None = None

    @property
    def kind(self) -> str:
        return "compressed_sparse" if self.index_dim else "heavily_compressed"

    def allocate(self, extent: CacheShape, dtype: torch.dtype, device: torch.device) -> "CompressedCache":
        overlap = self.index_dim is not None
        slots = min(extent.capacity, (1 + overlap) * self.rate + extent.rollback)

        def pool(dim: int) -> ops.Pool:  # Its last entry is a spare, for ops/static.py.
            entries = ops.KVTensor.empty((extent.rows, 1, extent.capacity // self.rate + 1, dim), dtype, device)
            recent = torch.empty(extent.rows, slots, 2 * (1 + overlap) * dim, dtype=torch.float32, device=device)
            return ops.Pool(self.rate, overlap, entries, recent)

        pools = [pool(dim) for dim in (self.window.key_dim, self.index_dim) if dim]
        return CompressedCache(self.window.allocate(extent, dtype, device), pools)

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        entries = positions.stop // self.rate
        seen = min(entries, len(positions) * (self.top_k or entries)) * self.window.nbytes(CacheShape(1, 1), dtype)
        scanned = entries * (self.index_dim or 0) * dtype.itemsize if entries > (self.top_k or entries) else 0
        return self.window.bytes_touched(positions, dtype) + seen + scanned

    def pooled_pairs(self, positions: range) -> tuple[int, int]:
        """How many pooled entries these queries attend to, and how many the indexer scores for them."""
        counts = torch.arange(positions.start + 1, positions.stop + 1) // self.rate
        if self.top_k is None:
            return int(counts.sum()), 0
        return int(counts.clamp(max=self.top_k).sum()), int(counts[counts > self.top_k].sum())


@dataclass(frozen=True)
class CompressedCache(LayerCache):
    window: AttentionCache
    pools: list[ops.Pool]

    def calibrated(self, calibration: Calibration) -> "CompressedCache":
        return replace(self, window=self.window.calibrated(calibration))

    def tensors(self) -> list[Tensor]:
        return self.window.tensors() + [t for pool in self.pools for t in (*pool.entries.tensors(), pool.recent)]

    def copy_row(self, row: int, source: LayerCache, source_row: int, written: int) -> None:
        assert isinstance(source, CompressedCache)
        self.window.copy_row(row, source.window, source_row, written)
        for ours, theirs in zip(self.pools, source.pools, strict=True):
            recent, finished = min(written, theirs.recent.shape[1]), written // ours.rate
            ours.recent[row, :recent] = theirs.recent[source_row, :recent]
            for target, origin in zip(ours.entries.tensors(), theirs.entries.tensors(), strict=True):
                target[row, :, :finished] = origin[source_row, :, :finished]

    def can_resume(self, length: int, written: int) -> bool:
        pool = self.pools[0]
        first_needed = max(0, length // pool.rate - pool.overlap) * pool.rate
        held = first_needed == length or first_needed >= written - pool.recent.shape[1]
        return held and self.window.can_resume(length, written)
