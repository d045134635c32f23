"""All that is needed to size a KV cache without allocating one."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch

from lamina.cache.base import CacheShape, KVCalibration, LayerCache, LayerSpec


class Offloader(Protocol):
    """Moves layers between their host buffers and their device buffers."""

    def stream_layers(self, parts: Sequence[list[slice]]) -> Iterator[LayerCache]:
        """Each layer's device buffer with its pages or slots in place. Ask for the next once its work is queued."""

    def synchronize(self) -> None:
        """Waits until the host may touch its buffers."""


class DeviceBuffer(NamedTuple):
    """Layers for which this is equal use the same memory on the device."""

    spec: LayerSpec
    dtype: torch.dtype
    number: int


@dataclass(frozen=True)
class CacheLayout:
    specs: Sequence[LayerSpec]
    dtypes: Sequence[torch.dtype]
    device: torch.device
    calibrations: Sequence[KVCalibration] = ()
    # To keep the cache in host memory: makes an offloader from each layer's host buffer and device buffer.
    offloader: Callable[[Sequence[LayerCache], Sequence[LayerCache]], Offloader] | None = None
    has_dummy_slot: bool = False  # One more slot and page, for the dummy sequence of padding and warm-up runs.

    @property
    def has_slot_state(self) -> bool:
        """Whether some layer has a ring or a state, so that pages alone cannot bring a prefix back."""
        return not all(spec.is_paged for spec in self.specs)

    @property
    def device_buffers(self) -> list[DeviceBuffer]:
        """The buffer of each layer. With offloading, layers of one spec are double-buffered: they share two."""
        return [
            DeviceBuffer(spec, dtype, index % 2 if self.offloader else index)
            for index, (spec, dtype) in enumerate(zip(self.specs, self.dtypes, strict=True))
        ]

    def allocated_shape(self, shape: CacheShape) -> CacheShape:
        if not self.has_dummy_slot:
            return shape
        return replace(shape, num_slots=shape.num_slots + 1, max_pages=shape.num_pages + 1)

    def device_bytes(self, shape: CacheShape) -> int:
        allocated = self.allocated_shape(shape)
        return sum(buffer.spec.nbytes(allocated, buffer.dtype) for buffer in set(self.device_buffers))

    def bytes_by_kind(self, shape: CacheShape) -> dict[str, int]:
        sizes = Counter[str]()
        for spec, dtype in zip(self.specs, self.dtypes, strict=True):
            sizes[spec.kind] += spec.nbytes(self.allocated_shape(shape), dtype)
        return {kind: size for kind, size in sizes.items() if size}

    def nbytes(self, shape: CacheShape) -> int:
        return sum(self.bytes_by_kind(shape).values())

    def bytes_touched(self, positions: range) -> int:
        return sum(spec.bytes_touched(positions, dtype) for spec, dtype in zip(self.specs, self.dtypes, strict=True))
