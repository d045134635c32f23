"""The cache of DeepSeek-V4's attention: a sliding window, and compressed entries for everything before it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina import ops
from lamina.cache.attention import AttentionCache, AttentionSpec
from lamina.cache.base import CacheShape, KVCalibration, LayerCache, LayerSpec


@dataclass(frozen=True)
class CompressedSpec(LayerSpec):
    """Heavily compressed attention (HCA); or, with an indexer, compressed sparse attention (CSA)."""

    sliding: AttentionSpec
    ratio: int
    index_dim: int | None = None
    top_k: int | None = None

    @property
    def kind(self) -> str:
        return "compressed_sparse" if self.index_dim else "heavily_compressed"

    def allocate(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> "CompressedCache":
        overlap = self.index_dim is not None
        spans_per_entry = 2 if overlap else 1
        pending_capacity = min(shape.capacity, spans_per_entry * self.ratio + shape.max_draft_tokens)
        # With static shapes every token writes an entry. A spare one takes those of the tokens that finish none.
        num_entries = shape.capacity // self.ratio + 1

        def empty(dim: int) -> ops.CompressedKV:
            entries = ops.KVTensor.empty((shape.num_slots, 1, num_entries, dim), dtype, device)
            pending = torch.empty(
                shape.num_slots, pending_capacity, 2 * spans_per_entry * dim, dtype=torch.float32, device=device
            )
            return ops.CompressedKV(self.ratio, overlap, entries, pending)

        return CompressedCache(
            self.sliding.allocate(shape, dtype, device),
            empty(self.sliding.key_dim),
            empty(self.index_dim) if self.index_dim else None,
        )

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        entries = positions.stop // self.ratio
        top_k = self.top_k or entries
        attended = min(entries, len(positions) * top_k) * self.sliding.nbytes(CacheShape(1, 1), dtype)
        indexed = entries * (self.index_dim or 0) * dtype.itemsize if entries > top_k else 0
        return self.sliding.bytes_touched(positions, dtype) + attended + indexed

    def count_pairs(self, positions: range) -> tuple[int, int]:
        """How many compressed entries these queries attend to, and how many the indexer scores for them."""
        counts = torch.arange(positions.start + 1, positions.stop + 1) // self.ratio
        if self.top_k is None:
            return int(counts.sum()), 0
        return int(counts.clamp(max=self.top_k).sum()), int(counts[counts > self.top_k].sum())


@dataclass(frozen=True)
class CompressedCache(LayerCache):
    sliding: AttentionCache
    compressed: ops.CompressedKV
    indexer_keys: ops.CompressedKV | None

    @property
    def _compressed_parts(self) -> list[ops.CompressedKV]:
        return [self.compressed, self.indexer_keys] if self.indexer_keys else [self.compressed]

    def calibrated(self, calibration: KVCalibration) -> "CompressedCache":
        return replace(self, sliding=self.sliding.calibrated(calibration))

    def tensors(self) -> list[Tensor]:
        tensors = self.sliding.tensors()
        for part in self._compressed_parts:
            tensors += [*part.entries.tensors(), part.pending]
        return tensors

    def copy_slot(self, slot: int, source: LayerCache, source_slot: int, written: int) -> None:
        assert isinstance(source, CompressedCache)
        self.sliding.copy_slot(slot, source.sliding, source_slot, written)
        for ours, theirs in zip(self._compressed_parts, source._compressed_parts, strict=True):
            pending = min(written, theirs.pending.shape[1])
            ours.pending[slot, :pending] = theirs.pending[source_slot, :pending]
            finished = written // ours.ratio
            for target, origin in zip(ours.entries.tensors(), theirs.entries.tensors(), strict=True):
                target[slot, :, :finished] = origin[source_slot, :, :finished]

    def can_resume(self, length: int, written: int) -> bool:
        kv = self.compressed
        first_needed = max(0, length // kv.ratio - kv.overlap) * kv.ratio
        has_pending = first_needed == length or first_needed >= written - kv.pending.shape[1]
        return has_pending and self.sliding.can_resume(length, written)
