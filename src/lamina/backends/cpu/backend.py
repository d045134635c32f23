"""Activations are float32, weights are packed in panels, and a step's kernels run from a tape."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

from torch import Tensor

from lamina.backends.base import MANY_TOKENS, Backend
from lamina.backends.cpu import bfloat12, kernels, native, probes  # noqa: F401  Importing the kernels registers them.
from lamina.backends.cpu.arena import Arena
from lamina.backends.cpu.dry_run import count_scratch
from lamina.backends.cpu.recording import RecordedTape, TapeGraph
from lamina.backends.cpu.tape import Tape
from lamina.backends.cpu.weight import PanelWeight, panel_format
from lamina.backends.graph import Graph, Stage
from lamina.backends.reference.backend import ReferenceBackend
from lamina.errors import notice
from lamina.ops.weight import PackedWeight, WeightSpec

MIN_COMPRESSED_WEIGHTS = 2**18  # for "auto": a smaller matrix gains less than its headers and exceptions cost


@dataclass(kw_only=True, eq=False)
class CpuBackend(ReferenceBackend):
    isa: str
    preferred_compute_type: str = "float32"
    compress_weights: bool | Literal["auto"] = False
    # For the steps that are not recorded. Fresh memory would cost each of them its page faults.
    _arena: Arena = field(init=False, repr=False, default_factory=Arena)
    _noticed_schemes: set[str] = field(init=False, repr=False, default_factory=set)

    attention_kernel = "native"

    @classmethod
    def for_this_cpu(cls, threads: int) -> Self:
        config = native.default_config(threads)
        return cls(threads=threads, isa=config.isa, preferred_compute_type=config.compute_type)

    def self_tested(self) -> Self:
        """AMX, VNNI and ARM's dot products have not run on real hardware, so a process tries them first."""
        if self.preferred_compute_type not in probes.TRIALS or probes.matmul_is_correct(self.kernel_config()):
            return self
        on_offer = native.lib.compute_types(self.isa)
        slower = on_offer[on_offer.index(self.preferred_compute_type) + 1]
        notice(f"a trial GEMM in {self.preferred_compute_type} came out wrong, so {slower} is used; please report this")
        return self.clone(preferred_compute_type=slower).self_tested()

    def kernel_config(self, batch_invariant: bool = False) -> native.KernelConfig:
        return native.KernelConfig(self.isa, self.threads, self.preferred_compute_type, batch_invariant)

    @property
    def mode(self) -> str:
        return "graph"

    def without_rounding(self) -> Backend:
        return self.clone(preferred_compute_type="float32")

    def create_weight(self, spec: WeightSpec) -> PackedWeight:
        if panel_format(spec):
            return PanelWeight(spec, self.kernel_config() if self._compresses(spec) else None)
        name = f"{spec.scheme.name} in groups of {spec.scheme.group_size}"
        if name not in self._noticed_schemes:
            self._noticed_schemes.add(name)
            notice(f"the native kernels cannot read {name}, so its matmuls run on the slower PyTorch ops")
        return super().create_weight(spec)

    def _compresses(self, spec: WeightSpec) -> bool:
        if spec.scheme != bfloat12.BFLOAT16 or spec.in_features > bfloat12.MAX_INPUTS:
            return False
        if self.compress_weights != "auto":
            return self.compress_weights
        # Without x86's byte shuffles, decoding is slower than memory. And AMX reads bfloat16 in place.
        is_faster = self.isa != "portable" and self.preferred_compute_type != "amx"
        return is_faster and spec.num_rows * spec.in_features >= MIN_COMPRESSED_WEIGHTS

    def compute_type(self, weight: PackedWeight, tokens: int = MANY_TOKENS) -> str:
        if not isinstance(weight, PanelWeight):
            return super().compute_type(weight, tokens)
        preferred = native.lib.ComputeType[self.preferred_compute_type]
        return native.lib.matmul_compute_type(self.isa, native.lib.Format[weight.format.name], preferred, tokens).name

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
