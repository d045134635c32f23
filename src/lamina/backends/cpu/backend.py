"""Activations are float32, weights are packed in panels, and a step's kernels run from a tape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from torch import Tensor

from lamina.backends.base import MANY_TOKENS, Backend
from lamina.backends.cpu import kernels, native, probes  # noqa: F401  Importing the kernels registers them.
from lamina.backends.cpu.arena import Arena
from lamina.backends.cpu.dry_run import count_scratch
from lamina.backends.cpu.panels import PANEL_FORMATS, PanelWeight
from lamina.backends.cpu.recording import RecordedTape, TapeGraph
from lamina.backends.cpu.tape import Tape
from lamina.backends.graph import Graph, Stage
from lamina.backends.reference.backend import ReferenceBackend
from lamina.errors import notice
from lamina.ops.weight import PackedWeight, WeightSpec


@dataclass(kw_only=True, eq=False)
class CpuBackend(ReferenceBackend):
    isa: str
    preferred_compute_type: str = "float32"
    # For the steps that are not recorded. Fresh memory would cost each of them its page faults.
    _arena: Arena = field(init=False, repr=False, default_factory=Arena)
    _noticed_schemes: set[str] = field(init=False, repr=False, default_factory=set)

    has_tiled_attention = True

    @classmethod
    def for_this_cpu(cls, threads: int) -> Self:
        config = native.default_config(threads)
        return cls(threads=threads, isa=config.isa, preferred_compute_type=config.compute_type)

    def self_tested(self) -> Self:
        """The AMX kernel has run only on a software model, so a process tries it before it relies on it."""
        if self.preferred_compute_type != "amx" or probes.matmul_is_correct(self.kernel_config()):
            return self
        notice("a trial GEMM on AMX came out wrong, so matmuls use 16-bit integers; please report this")
        return self.clone(preferred_compute_type="int16")

    def kernel_config(self, batch_invariant: bool = False) -> native.KernelConfig:
        return native.KernelConfig(self.isa, self.threads, self.preferred_compute_type, batch_invariant)

    @property
    def mode(self) -> str:
        return "graph"

    def without_rounding(self) -> Backend:
        return self.clone(preferred_compute_type="float32")

    def create_weight(self, spec: WeightSpec) -> PackedWeight:
        name = spec.scheme.name
        if name in PANEL_FORMATS:
            return PanelWeight(spec)
        if name not in self._noticed_schemes:
            self._noticed_schemes.add(name)
            notice(f"the native kernels cannot read {name}, so its matmuls run on the slower PyTorch ops")
        return super().create_weight(spec)

    def compute_type(self, weight: PackedWeight, tokens: int = MANY_TOKENS) -> str:
        if not isinstance(weight, PanelWeight):
            return super().compute_type(weight, tokens)
        preferred = native.lib.ComputeType[self.preferred_compute_type]
        return native.lib.matmul_compute_type(native.lib.Format[weight.scheme.name], preferred, tokens).name

    def is_batch_invariant(self, weights: Iterable[PackedWeight]) -> bool:
        return all(isinstance(weight, PanelWeight) for weight in weights)

    def dispatcher(self, *, static: bool = False, batch_invariant: bool = False, immediate: bool = False) -> Tape:
        config = self.kernel_config(batch_invariant)
        return Tape(config, self._arena, immediate=immediate, strict=self.strict, profiler=self.profiler)

    @property
    def can_capture(self) -> bool:
        return self.use_graphs

    @property
    def pads_batches(self) -> bool:
        return False  # A tape replays for any number of tokens up to its own.

    def capture(
        self, stages: Sequence[Stage], inputs: Sequence[Tensor], *, static: bool = True, batch_invariant: bool = False
    ) -> Graph:
        config = self.kernel_config(batch_invariant)
        new_tape = partial(RecordedTape, config, inputs, strict=self.strict, profiler=self.profiler)
        return TapeGraph(new_tape, stages, inputs[0])

    def scratch_bytes(self, steps: Iterable[Callable[[], object]]) -> int:
        return count_scratch(self.kernel_config(), steps)

    def release_scratch(self, over_bytes: int = 0) -> None:
        if self._arena.nbytes > over_bytes:
            self._arena = Arena()

    def describe_machine(self) -> dict[str, Any]:
        return super().describe_machine() | {"isa": self.isa}

    def measure_ceilings(self) -> dict[str, float]:
        return probes.measure_ceilings(self.kernel_config())

    def probe_drift(self, weights: Tensor) -> dict[str, float]:
        return probes.probe_drift(self.kernel_config(), weights)
