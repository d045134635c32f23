"""The cache of an attention layer: pages where it is full, and a ring for each slot where it has a window."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lamina import ops
from lamina.cache.base import CacheShape, KVCalibration, LayerCache, LayerSpec
from lamina.utils.memory import HOST


@dataclass(frozen=True)
class AttentionSpec(LayerSpec):
    num_kv_heads: int
    key_dim: int
    value_dim: int
    window: ops.AttentionWindow = field(default_factory=ops.AttentionWindow)
    values_in_keys: bool = False  # The values are the keys' first channels, as in MLA, so only keys are stored.
    # Later layers read it too. It is then paged, since a ring would have evicted keys that their queries see.
    is_shared: bool = False

    @property
    def kind(self) -> str:
        if self.window.sliding:
            return "sliding"
        if self.window.chunk:
            return "chunked"
        return "latent" if self.values_in_keys else "full"

    @property
    def is_paged(self) -> bool:
        return self.is_shared or not self.window.max_keys

    def allocate(self, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> "AttentionCache":
        if self.window.max_keys and not self.is_shared:
            count = shape.num_slots
            length = min(shape.capacity, self.window.max_keys + shape.max_draft_tokens)
        else:
            count = shape.num_pages
            length = shape.page_size

        def empty(dim: int) -> ops.KVTensor:  # Never zeroed: no op reads an entry that its sequence has not written.
            return ops.KVTensor.empty((count, self.num_kv_heads, length, dim), dtype, device)

        keys = empty(self.key_dim)
        kv = ops.KV.from_keys(keys, self.value_dim) if self.values_in_keys else ops.KV(keys, empty(self.value_dim))
        return AttentionCache(kv, self.window, wraps=not self.is_paged and length < shape.capacity)

    def bytes_touched(self, positions: range, dtype: torch.dtype) -> int:
        entries = positions.stop - self.window.first_visible(positions.start)
        return entries * self.nbytes(CacheShape(1, 1), dtype)


@dataclass(frozen=True)
class AttentionCache(LayerCache):
    kv: ops.KV
    window: ops.AttentionWindow
    wraps: bool
    observers: tuple[Callable[[Tensor], object], ...] = ()  # of fp8 calibration

    def observe(self, keys: Tensor, values: Tensor) -> None:
        for observer, entries in zip(self.observers, (keys, values), strict=False):
            observer(entries)

    def with_page_table(self, page_table: Tensor) -> "AttentionCache":
        def paged(stored: ops.KVTensor) -> ops.KVTensor:
            scales = None if stored.scales is None else _head_major(stored.scales)
            return ops.PagedKVTensor(_head_major(stored.data), scales, stored.static_scale, page_table=page_table)

        return replace(self, kv=replace(self.kv, keys=paged(self.kv.keys), values=paged(self.kv.values)))

    def calibrated(self, calibration: KVCalibration) -> "AttentionCache":
        keys = replace(self.kv.keys, static_scale=calibration.key_scale)
        values = replace(self.kv.values, static_scale=calibration.value_scale)
        return replace(self, kv=replace(self.kv, keys=keys, values=values), observers=calibration.observers)

    def tensors(self) -> list[Tensor]:
        return self.kv.tensors()

    def copy_slot(self, slot: int, source: LayerCache, source_slot: int, written: int) -> None:
        # Rings of different capacities agree on their offsets as long as neither has wrapped.
        for target, origin in zip(self.tensors(), source.tensors(), strict=True):
            count = min(written, origin.shape[2])
            target[slot, :, :count] = origin[source_slot, :, :count]

    def can_resume(self, length: int, written: int) -> bool:
        first_needed = self.window.first_visible(length)
        return first_needed == length or first_needed >= written - self.kv.keys.capacity

    def would_evict_visible_keys(self, batch: ops.ForwardBatch) -> bool:
        """Whether a sequence's later tokens could overwrite entries that its earlier ones still have to see."""
        return self.wraps and (self.window.max_keys or 0) + batch.max_query_len - 1 > self.kv.keys.capacity


def _head_major(empty: Tensor) -> Tensor:
    """The same [pages, heads, page size, dim]. On the host, each head's pages come to lie side by side.

    A CPU reads consecutive pages a tenth faster that way. A GPU keeps each page whole, to copy it in one piece.
    """
    if empty.device != HOST:
        return empty
    pages, _, page_size, _ = empty.shape
    entry = empty.stride(2)
    return empty.as_strided(empty.shape, (page_size * entry, pages * page_size * entry, entry, 1))
