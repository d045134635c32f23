"""The cache of a full, sliding or chunked attention layer. All three are rings; a full one never wraps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lamina import ops
from lamina.cache.layer import CacheShape, Calibration, LayerCache, LayerSpec


@dataclass(frozen=True)
class AttentionSpec(LayerSpec):
    heads: int
    key_dim: int
    value_dim: int
    reach: ops.AttentionWindow = field(default_factory=ops.AttentionWindow)
    shared: bool = False  # The values are the keys' first channels, so only the keys are stored.

    @property
    def kind(self) -> str:
        return (
            "sliding" if self.reach.window else "chunked" if self.reach.chunk else "latent" if self.shared else "full"
        )

    def allocate(self, extent: CacheShape, dtype: torch.dtype, device: torch.device) -> "AttentionCache":
        limit = self.reach.limit
        slots = min(extent.capacity, limit + extent.rollback) if limit else extent.capacity
        # Never zeroed: no op reads a slot that its row has not written.
        keys = ops.KVTensor.empty((extent.rows, self.heads, slots, self.key_dim), dtype, device)
        if self.shared:
            kv = ops.KV.sharing(keys, self.value_dim)
        else:
            kv = ops.KV(keys, ops.KVTensor.empty((extent.rows, self.heads, slots, self.value_dim), dtype, device))
        return AttentionCache(kv, self.reach, wraps=slots < extent.capacity)

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        entries = positions.stop - self.reach.first_visible(positions.start)
        return entries * self.nbytes(CacheShape(1, 1), dtype)


@dataclass(frozen=True)
class AttentionCache(LayerCache):
    kv: ops.KV
    reach: ops.AttentionWindow
    wraps: bool
    observers: tuple[Callable[[Tensor], object], ...] = ()

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,  # None where the values are a part of the keys
        rotation: ops.Rotation | None,
        scoring: ops.Scoring,
        step: ops.ForwardBatch,
        pooled: ops.Pooled | None = None,
    ) -> Tensor:
        """Adds a step's keys and values, and attends to all that its queries see. Each is [tokens, heads, dim]."""
        if rotation and not step.options.fused_rope:
            q, k, rotation = ops.rope(q, rotation), ops.rope(k, rotation), None
        if self.observers:
            keys = ops.rope(k, rotation)
            self.observe(keys, keys if v is None else v)
        staged = ops.staging(self.kv, len(k)) if self._evicts_own_keys(step) else None
        rotated = ops.rope_store(q, k, v, rotation, staged or self.kv, step)
        out = ops.attention(rotated, self.kv, self.reach, scoring, step, staged, pooled)
        if staged:
            ops.rope_store(q, k, v, rotation, self.kv, step)
        return out

    def observe(self, keys: Tensor, values: Tensor) -> None:
        for observer, entries in zip(self.observers, (keys, values), strict=False):
            observer(entries)

    def calibrated(self, calibration: Calibration) -> "AttentionCache":
        keys = replace(self.kv.keys, fixed_scale=calibration.key_scale)
        values = replace(self.kv.values, fixed_scale=calibration.value_scale)
        return replace(self, kv=replace(self.kv, keys=keys, values=values), observers=calibration.observers)

    def _evicts_own_keys(self, step: ops.ForwardBatch) -> bool:
        """Whether a run's later tokens could overwrite entries that its earlier ones still have to see."""
        return self.wraps and (self.reach.limit or 0) + step.longest_run - 1 > self.kv.keys.slots

    def tensors(self) -> list[Tensor]:
        return self.kv.tensors()

    def copy_row(self, row: int, source: LayerCache, source_row: int, written: int) -> None:
        # Rings of different sizes agree on their slots as long as neither has wrapped.
        for ours, theirs in zip(self.tensors(), source.tensors(), strict=True):
            live = min(written, theirs.shape[2])
            ours[row, :, :live] = theirs[source_row, :, :live]

    def can_resume(self, length: int, written: int) -> bool:
        first = self.reach.first_visible(length)
        return first == length or first >= written - self.kv.keys.slots
