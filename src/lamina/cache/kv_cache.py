"""The memory of a model's KV cache: a list of layers, and the page table of those that are paged."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from lamina.cache.base import CacheShape, LayerCache, pages_for
from lamina.cache.layout import CacheLayout, Offloader
from lamina.utils.memory import HOST


class KVCache:
    """Every method works in place, so captured graphs keep their addresses. `KVCacheManager` knows what is in it."""

    def __init__(self, layout: CacheLayout, shape: CacheShape) -> None:
        self.layout = layout
        self.shape = shape
        self.dummy_slot = shape.num_slots if layout.has_dummy_slot else None
        allocated = layout.allocated_shape(shape)
        self._paged = [index for index, spec in enumerate(layout.specs) if spec.is_paged]
        self._in_slots = [index for index, spec in enumerate(layout.specs) if not spec.is_paged]

        self._host_table = np.zeros((allocated.num_slots, shape.pages_per_slot if self._paged else 0), dtype=np.int32)
        self._host_table[shape.num_slots :] = shape.num_pages  # The dummy slot has the one page after the others.
        self.page_table = torch.from_numpy(self._host_table).to(layout.device, non_blocking=True)
        self._changed_slots: set[int] = set()  # that a GPU's copy of the table lacks

        buffers = layout.device_buffers
        memory = {key: key.spec.allocate(allocated, key.dtype, layout.device) for key in dict.fromkeys(buffers)}
        self.layers = [memory[key] for key in buffers]
        for index in self._paged:
            self.layers[index] = self.layers[index].with_page_table(self.page_table)
        for index, calibration in enumerate(layout.calibrations):
            self.layers[index] = self.layers[index].calibrated(calibration)
        self._offloader: Offloader | None = None
        if layout.offloader:
            host_layers = [key.spec.allocate(allocated, key.dtype, HOST) for key in buffers]
            self._offloader = layout.offloader(host_layers, self.layers)
            self.layers = host_layers

    @classmethod
    def unshared(cls, layout: CacheLayout, shape: CacheShape) -> "KVCache":
        """For use without a manager: every slot has a run of pages of its own."""
        cache = cls(layout, shape)
        for page in range(shape.num_pages):
            slot, number = divmod(page, shape.pages_per_slot)
            cache.assign_page(slot, number, page)
        cache._upload_page_table()
        return cache

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def assign_page(self, slot: int, number: int, page: int) -> None:
        if self._paged:
            self._host_table[slot, number] = page
            if self.layout.device != HOST:
                self._changed_slots.add(slot)

    def device_layers(self, lengths: Mapping[int, int]) -> Iterable[LayerCache]:
        """The layers for a step that takes slots to these lengths. Take each only when the one before has been used."""
        self._upload_page_table()
        if not self._offloader:
            return self.layers
        slots = _runs(lengths)
        pages = _runs(page for slot, end in lengths.items() for page in self._host_table[slot, : pages_for(end)])
        return self._offloader.stream_layers([pages if spec.is_paged else slots for spec in self.layout.specs])

    def can_resume(self, length: int, written: int) -> bool:
        return all(self.layers[index].can_resume(length, written) for index in self._in_slots)

    def copy_slot(self, slot: int, source_slot: int, written: int, source: "KVCache | None" = None) -> None:
        """Copies the rings and states of a slot that has reached `written` tokens."""
        source = source or self
        source._synchronize()
        self._synchronize()
        for index in self._in_slots:
            self.layers[index].copy_slot(slot, source.layers[index], source_slot, written)

    def copy_page(self, page: int, source_page: int, length: int) -> None:
        self._synchronize()
        for index in self._paged:
            for tensor in self.layers[index].tensors():
                tensor[page, :, :length] = tensor[source_page, :, :length]

    def copy_pages_from(self, smaller: "KVCache", count: int) -> None:
        """Takes over the page table and the first pages of the cache that this one replaces."""
        smaller._synchronize()
        for index in self._paged:
            for target, origin in zip(self.layers[index].tensors(), smaller.layers[index].tensors(), strict=True):
                target[:count, :, : smaller.shape.page_size] = origin[:count]
        table = smaller._host_table[: smaller.shape.num_slots]
        self._host_table[: len(table), : table.shape[1]] = table
        if self._paged and self.layout.device != HOST:
            self._changed_slots.update(range(len(table)))

    def _upload_page_table(self) -> None:
        for slots in _runs(self._changed_slots):
            self.page_table[slots].copy_(torch.from_numpy(self._host_table[slots]), non_blocking=True)
        self._changed_slots.clear()

    def _synchronize(self) -> None:
        if self._offloader:
            self._offloader.synchronize()


def _runs(indices: Iterable[int]) -> list[slice]:
    """The fewest slices that cover just these."""
    runs: list[slice] = []
    for index in sorted(set(map(int, indices))):
        if runs and runs[-1].stop == index:
            runs[-1] = slice(runs[-1].start, index + 1)
        else:
            runs.append(slice(index, index + 1))
    return runs
