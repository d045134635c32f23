"""Layers that own a matrix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from lamina import ops
from lamina.checkpoint.lazy import LazyTensor, gated, in_whole_panels, stacked
from lamina.checkpoint.weights import Weights
from lamina.errors import UnsupportedModelError
from lamina.layers.cost import Cost, Layer, Work
from lamina.ops.collective import Ranks
from lamina.ops.matrix import PANEL

Arrange = Callable[..., LazyTensor]

# From the names in configs to those of the ops.
ACTIVATIONS = {
    "linear": "identity",
    "relu": "relu",
    "relu2": "relu2",
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
}


def activation_named(name: str) -> str:
    if name not in ACTIVATIONS:
        raise UnsupportedModelError(f"the activation {name!r}")
    return ACTIVATIONS[name]


class _Product(Layer):
    def __init__(self, weight: ops.PackedWeight, bias: Tensor | None, outputs: int) -> None:
        """`outputs` leaves out the matrix's padding."""
        super().__init__()
        self.weight, self.bias, self._outputs = weight, bias, outputs

    def own_cost(self, work: Work) -> Cost:
        bias_bytes = 0 if self.bias is None else self.bias.nbytes
        return Cost(self.weight.nbytes + bias_bytes, 2 * work.tokens * self._outputs * self.weight.inputs)


class Linear(_Product):
    def __init__(
        self,
        weight: ops.PackedWeight,
        bias: Tensor | None = None,
        activation: str = "identity",
        ranks: Ranks | None = None,
    ) -> None:
        """With `ranks`, it holds one rank's inputs, and its result is their sum."""
        super().__init__(weight, bias, weight.outputs)
        self.activation, self.ranks = activation, ranks or Ranks()

    @classmethod
    def load(
        cls,
        weights: Weights,
        inputs: int,
        outputs: int,
        bias: bool = False,
        activation: str = "identity",
        transposed: bool = False,
        arrange: Callable[[LazyTensor], LazyTensor] = stacked,
    ) -> "Linear":
        """`arrange` may pick and order the outputs."""
        return cls(*_combined({weights: outputs}, inputs, bias, arrange, transposed), activation)

    @classmethod
    def fused(
        cls, weights: Weights, inputs: int, parts: Mapping[str, int], bias: bool = False, arrange: Arrange = stacked
    ) -> "Linear":
        """Several projections of one input, by name and width, with their outputs side by side."""
        return cls(*_combined({weights / name: width for name, width in parts.items()}, inputs, bias, arrange))

    @classmethod
    def summed(
        cls, weights: Weights, ranks: Ranks, own: range, inputs: int, outputs: int, bias: bool, transposed: bool = False
    ) -> "Linear":
        """The projection that ends a sharded layer, of whose inputs this rank has its `own`."""
        matrix = weights.matrix(weights.rows("weight", outputs, inputs, transposed).columns(own))
        offset = ranks.own_part(weights.small("bias", outputs)) if bias else None
        return cls(matrix, None if offset is None else keep_bias(weights, offset), ranks=ranks)

    def forward(self, x: Tensor, residual: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """`bias` stands in for its own."""
        bias, residual = self.bias if bias is None else bias, self.ranks.own_part(residual)
        return self.ranks.total(ops.linear(self.weight.admit(x), self.weight, bias, self.activation, residual))


class GatedLinear(_Product):
    """activation(gate(x)) * up(x), in one pass over one matrix."""

    def __init__(self, weights: Weights, inputs: int, gating: ops.Gating, own: range, bias: bool = False) -> None:
        parts = {weights / "gate_proj": gating.width, weights / "up_proj": gating.width}
        matrix, offset = _combined(parts, inputs, bias, lambda gate, up: gated(gate.pick(own), up.pick(own)))
        super().__init__(matrix, offset, 2 * len(own))
        self.gating = replace(gating, width=len(own))

    def forward(self, x: Tensor) -> Tensor:
        return ops.gated_linear(self.weight.admit(x), self.weight, self.bias, self.gating)


class GroupedLinear(_Product):
    """A matrix of its own for each group of [tokens, groups, inputs]."""

    def __init__(self, weight: ops.PackedWeight, groups: int, width: int) -> None:
        super().__init__(weight, None, groups * width)
        self.groups, self.width = groups, width

    @classmethod
    def of(cls, weights: Weights, groups: Sequence[LazyTensor]) -> "GroupedLinear":
        return cls(weights.matrix(stacked(*map(in_whole_panels, groups))), len(groups), groups[0].outputs)

    def forward(self, x: Tensor) -> Tensor:
        return ops.grouped_linear(self.weight.admit(x), self.weight, self.width)


class Embedding(Layer):
    def __init__(self, table: ops.PackedWeight, scale: float = 1.0) -> None:
        super().__init__()
        self.table, self.scale = table, scale

    def forward(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.embedding(ids, self.table, self.scale, residual)

    def own_cost(self, work: Work) -> Cost:
        return Cost(work.tokens * self.table.inputs * self.table.dtype.itemsize)


def keep_bias(weights: Weights, bias: Tensor) -> Tensor:
    return weights.keep(pad(bias, (0, -len(bias) % PANEL)))


def _combined(
    parts: Mapping[Weights, int], inputs: int, bias: bool, arrange: Arrange, transposed: bool = False
) -> tuple[ops.PackedWeight, Tensor | None]:
    weights = next(iter(parts))
    matrix = weights.matrix(arrange(*(part.rows("weight", size, inputs, transposed) for part, size in parts.items())))
    if not bias:
        return matrix, None
    columns = (LazyTensor.of(part.small("bias", size)[:, None]) for part, size in parts.items())
    return matrix, keep_bias(weights, arrange(*columns).whole()[:, 0])
