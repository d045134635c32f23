"""A model's weights: sized as the model is built, then read and packed into one buffer when it first runs."""

import time

import torch

from lamina.backends import Backend, host_backend
from lamina.checkpoint.lazy import LazyTensor
from lamina.ops.weight import PackedWeight
from lamina.utils.memory import Prefaulter
from lamina.utils.numbers import round_up

ALIGNMENT = 256  # whole cache lines, and what cuBLAS prefers


class WeightStore:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.packed: list[PackedWeight] = []
        self.nbytes = 0  # of the packed weights and the small tensors
        self.memory = torch.empty(0)  # that the packed weights lie in
        self.load_seconds = 0.0
        self.prefaulter: Prefaulter | None = None
        self._pending: list[tuple[PackedWeight, LazyTensor]] = []

    @property
    def pending_bytes(self) -> int:
        """What `load` will allocate."""
        return sum(round_up(weight.nbytes, ALIGNMENT) for weight, _ in self._pending)

    @property
    def unquantized_fusions(self) -> list[str]:
        """The names of each kind of fused weight, still to be loaded, that loses its parts' quantization."""
        names = [weight.short_names for weight, source in self._pending if source.lost_quantization]
        return list(dict.fromkeys(names))

    def add(self, weight: PackedWeight, source: LazyTensor) -> None:
        self.nbytes += weight.nbytes
        self.packed.append(weight)
        self._pending.append((weight, source))

    def load(self) -> None:
        if not self._pending:
            return
        started = time.perf_counter()
        prefaulter = self.prefaulter
        self.prefaulter = None
        allocate = prefaulter.take_buffer if prefaulter else self.backend.allocate_weights
        self.memory = allocate(self.pending_bytes)
        offset = 0
        # The host quantizes for every back end, so that all of them get the same codes.
        with host_backend(torch.get_num_threads()).dispatcher(immediate=True).running():
            for weight, source in self._pending:
                weight.load(self.memory[offset : offset + weight.nbytes], source.read)
                offset += round_up(weight.nbytes, ALIGNMENT)
        self._pending.clear()
        self.load_seconds += time.perf_counter() - started
