"""A KV cache that lives in host memory, whose layers are copied to the GPU for their turn in a step."""

from collections.abc import Iterator, Sequence

import torch

from lamina.cache import LayerCache
from lamina.utils import host
from lamina.utils.numbers import next_power_of_two


class KVOffloader:
    """Overlaps layer i-1's write-back and layer i+1's prefetch with layer i's compute, on a second stream."""

    def __init__(
        self, device: torch.device, host_buffers: Sequence[LayerCache], device_buffers: Sequence[LayerCache]
    ) -> None:
        """Layers may share a device buffer, unless they are neighbours."""
        self._device = device
        self._host_buffers = host_buffers
        self._device_buffers = device_buffers
        self._copy_stream = torch.cuda.Stream(device)
        tensors = [tensor for layer in host_buffers for tensor in layer.tensors()]
        torch._C._host_emptyCache()  # PyTorch would keep earlier caches pinned.
        needed = sum(next_power_of_two(tensor.nbytes) for tensor in tensors)  # as its pinned allocator rounds them
        host.require_memory("on the host, the offloaded cache", needed, "ask for fewer tokens or sequences")
        for tensor in tensors:
            tensor.data = torch.empty_like(tensor, pin_memory=True)  # Only pinned memory is copied asynchronously.

    def stream_layers(self, parts: Sequence[list[slice]]) -> Iterator[LayerCache]:
        compute_stream = torch.cuda.current_stream(self._device)
        self._copy_stream.wait_stream(compute_stream)
        prefetched = self._copy(self._device_buffers[0], self._host_buffers[0], parts[0])
        for index, layer in enumerate(self._device_buffers):
            compute_stream.wait_event(prefetched)
            if index + 1 < len(self._device_buffers):
                prefetched = self._copy(
                    self._device_buffers[index + 1], self._host_buffers[index + 1], parts[index + 1]
                )
            yield layer
            self._copy_stream.wait_stream(compute_stream)
            self._copy(self._host_buffers[index], layer, parts[index])
        compute_stream.wait_stream(self._copy_stream)

    def synchronize(self) -> None:
        self._copy_stream.synchronize()

    def _copy(self, target: LayerCache, source: LayerCache, part: list[slice]) -> torch.cuda.Event:
        with torch.cuda.stream(self._copy_stream):
            for to_tensor, from_tensor in zip(target.tensors(), source.tensors(), strict=True):
                for run in part:
                    to_tensor[run].copy_(from_tensor[run], non_blocking=True)
        return self._copy_stream.record_event()
