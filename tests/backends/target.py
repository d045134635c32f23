"""A back end under test, reached only through the `Backend` interface."""

from dataclasses import dataclass, field

import torch
from guarded import assert_close

from lamina import ops
from lamina.backends import Backend
from lamina.checkpoint.lazy import LazyTensor, per_tensor_scale
from lamina.ops.batch import SequenceSpan
from lamina.ops.weight import WeightSpec
from lamina.quant import SCHEMES, Unquantized

FLOAT_SCHEMES = ["float32", "bfloat16", "float16"]
WEIGHT_SCHEMES = [*FLOAT_SCHEMES, *SCHEMES]
# By the type in which the activations are multiplied, and relative to the result's amax.
TOLERANCES = {"float32": 1e-5, "int16": 3e-4, "amx": 3e-4, "int8": 2e-2, "float16": 2e-3, "bfloat16": 2e-2, "fp8": 6e-2}
HOST_OPS = {ops.sample, ops.tap}  # They hand values to Python, which a static graph cannot.


@dataclass
class Target:
    backend: Backend
    static: bool = False
    ops_run: set = field(default_factory=set)

    def run(self, op, *args):
        """Moves the tensors among `args` to the device. A static target runs the op in a graph, if it has graphs."""
        self.ops_run.add(op)
        args = [self.to_device(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        if self.static and self.backend.can_capture and op not in HOST_OPS:
            originals = [(arg, arg.clone()) for arg in args if op is ops.linear_attention and torch.is_tensor(arg)]
            graph = self.backend.capture([lambda _: op(*args)], [self.to_device(torch.zeros(1))])
            for arg, original in originals:  # The warm-up moved the states on. An engine's runs on the dummy slot.
                arg.copy_(original)
            return graph.replay(1)
        with self.backend.dispatcher(static=self.static).running():
            return op(*args)

    def to_device(self, tensor):
        return tensor.to(self.backend.device)

    def convert(self, matrix, scheme_name):
        """The matrix as a `LazyTensor` in this back end's variant of a scheme."""
        if scheme_name in FLOAT_SCHEMES:
            return LazyTensor.of(matrix).to(Unquantized(dtype=getattr(torch, scheme_name)))
        scheme = self.backend.weight_scheme(scheme_name)
        if scheme.global_scale_range:
            scale = matrix.abs().max() / scheme.global_scale_range
            return LazyTensor.of(matrix).to(scheme, per_tensor_scale(lambda: scale))
        return LazyTensor.of(matrix).to(scheme)

    def random_weight(self, scheme_name, out_features, in_features, num_matrices=1, gated=False):
        """A loaded weight, and in float64 the values that its codes stand for: [matrices * outputs, inputs]."""
        rows = num_matrices * out_features
        matrix = torch.randn(rows, in_features) * torch.rand(rows, 1).add(0.5) / in_features**0.5
        codes = self.convert(matrix, scheme_name).read(0, rows)
        weight = self.backend.create_weight(WeightSpec(codes.scheme, out_features, in_features, num_matrices, gated))
        memory = self.backend.allocate_weights(weight.nbytes)
        weight.load(memory, codes.slice_rows)
        return weight, codes.dequantize().double()

    def batch(self, spans, **options):
        """`spans` maps a slot to its positions."""
        slots = []
        positions = []
        host_spans = []
        for slot, span in spans.items():
            host_spans.append(SequenceSpan(slot, slice(len(slots), len(slots) + len(span)), span))
            slots += [slot] * len(span)
            positions += span
        slots, positions = self.to_device(torch.tensor([slots, positions], dtype=torch.int32))
        return ops.ForwardBatch(
            token_ids=torch.zeros_like(slots),
            slots=slots,
            positions=positions,
            rope_lengths=positions + 1,
            max_query_len=max(map(len, spans.values())),
            options=ops.AttentionOptions(**options),
            max_seq_len=max(span.stop for span in spans.values()),
            host_spans=() if self.backend.is_host or self.static else tuple(host_spans),
        )

    def tolerance(self, weight=None):
        """For attention, or for a matmul by this weight. A GPU may round their inputs to the model's dtype."""
        tolerance = TOLERANCES[Unquantized(dtype=self.backend.weight_dtype).name]
        if weight is None:
            return tolerance
        compute_types = [self.backend.compute_type(weight), self.backend.compute_type(weight, tokens=1)]
        return max(tolerance, *(TOLERANCES[name] for name in compute_types))

    def check(self, actual, expected, tolerance=1e-5):
        """Holds an activation to its float64 oracle."""
        assert actual.dtype in (self.backend.activation_dtype, torch.float32), actual.dtype
        if actual.dtype != torch.float32:  # The result itself is rounded.
            tolerance += torch.finfo(actual.dtype).eps / 2
        assert actual.device.type == self.backend.device.type, actual.device
        assert_close(actual.cpu(), expected, tolerance)
