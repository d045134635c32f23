"""Cache layers that live in the host's memory, and visit the GPU for their turn in a step."""

from collections.abc import Iterator, Sequence

import torch

from lamina.cache.layer import LayerCache
from lamina.ops.arena import power_of_two
from lamina.utils import host


class KVOffloader:
    """While one layer computes, a second stream takes the layer before it home and fetches the next."""

    def __init__(self, homes: Sequence[LayerCache], seats: Sequence[LayerCache], device: torch.device) -> None:
        """`seats` gives each layer its place on the card. Layers may share one, unless they are neighbours."""
        self._homes, self._seats, self._device = homes, seats, device
        self._copies = torch.cuda.Stream(device)
        tensors = [tensor for home in homes for tensor in home.tensors()]
        torch._C._host_emptyCache()  # PyTorch keeps earlier caches pinned, and rounds each tensor up.
        needed = sum(power_of_two(tensor.nbytes) for tensor in tensors)
        host.require_memory("on the host, the offloaded cache", needed, "ask for fewer tokens or rows")
        for tensor in tensors:
            tensor.data = torch.empty_like(tensor, pin_memory=True)  # Only pinned memory is copied in the background.

    def visits(self, rows: slice) -> Iterator[LayerCache]:
        """Each layer with these rows in place. Asking for the next says that its work has been queued."""
        compute, copies = torch.cuda.current_stream(self._device), self._copies
        copies.wait_stream(compute)
        arrival = self._move(0, rows, homewards=False)
        for index, seat in enumerate(self._seats):
            compute.wait_event(arrival)
            if index + 1 < len(self._seats):
                arrival = self._move(index + 1, rows, homewards=False)
            yield seat
            copies.wait_stream(compute)
            self._move(index, rows, homewards=True)
        compute.wait_stream(copies)

    def settle(self) -> None:
        """Waits until the host may touch the layers."""
        self._copies.synchronize()

    def _move(self, index: int, rows: slice, homewards: bool) -> torch.cuda.Event:
        with torch.cuda.stream(self._copies):
            for home, seat in zip(self._homes[index].tensors(), self._seats[index].tensors(), strict=True):
                target, source = (home, seat) if homewards else (seat, home)
                target[rows].copy_(source[rows], non_blocking=True)
        return self._copies.record_event()
