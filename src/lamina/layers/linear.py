"""Layers that own a matrix."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.nn.functional import pad

from lamina import ops
from lamina.checkpoint.rows import Rows, gated, in_whole_panels, stacked
from lamina.checkpoint.weights import Weights
from lamina.errors import UnsupportedModelError
from lamina.layers.cost import Cost, Layer, Work
from lamina.ops.matrix import PANEL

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
    def __init__(self, weight: ops.Matrix, bias: Tensor | None, outputs: int) -> None:
        """`outputs` leaves out the matrix's padding."""
        super().__init__()
        self.weight, self.bias, self._outputs = weight, bias, outputs

    def own_cost(self, work: Work) -> Cost:
        bias_bytes = 0 if self.bias is None else self.bias.nbytes
        return Cost(self.weight.nbytes + bias_bytes, 2 * work.tokens * self._outputs * self.weight.inputs)


class Linear(_Product):
    def __init__(self, weight: ops.Matrix, bias: Tensor | None = None, activation: str = "identity") -> None:
        super().__init__(weight, bias, weight.outputs)
        self.activation = activation

    @classmethod
    def load(
        cls,
        weights: Weights,
        inputs: int,
        outputs: int,
        bias: bool = False,
        activation: str = "identity",
        transposed: bool = False,
    ) -> "Linear":
        matrix = weights.matrix(weights.rows("weight", outputs, inputs, transposed))
        return cls(matrix, keep_bias(weights, weights.small("bias", outputs)) if bias else None, activation)

    @classmethod
    def fused(
        cls,
        weights: Weights,
        inputs: int,
        parts: Mapping[str, int],
        bias: bool = False,
        combine: Callable[..., Rows] = stacked,
    ) -> "Linear":
        """Several projections of one input, by name and width, with their outputs side by side."""
        return cls(*_combined(weights, inputs, parts, bias, combine))

    def forward(self, x: Tensor, residual: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """`bias` stands in for its own."""
        return ops.linear(
            self.weight.admit(x), self.weight, self.bias if bias is None else bias, self.activation, residual
        )


class GatedLinear(_Product):
    """activation(gate(x)) * up(x), in one pass over one matrix."""

    def __init__(self, weights: Weights, inputs: int, gating: ops.Gating, bias: bool = False) -> None:
        parts = {"gate_proj": gating.width, "up_proj": gating.width}
        super().__init__(*_combined(weights, inputs, parts, bias, gated), 2 * gating.width)
        self.gating = gating

    def forward(self, x: Tensor) -> Tensor:
        return ops.gated_linear(self.weight.admit(x), self.weight, self.bias, self.gating)


class GroupedLinear(_Product):
    """A matrix of its own for each group of [tokens, groups, inputs]."""

    def __init__(self, weight: ops.Matrix, groups: int, width: int) -> None:
        super().__init__(weight, None, groups * width)
        self.groups, self.width = groups, width

    @classmethod
    def of(cls, weights: Weights, groups: Sequence[Rows]) -> "GroupedLinear":
        return cls(weights.matrix(stacked(*map(in_whole_panels, groups))), len(groups), groups[0].outputs)

    def forward(self, x: Tensor) -> Tensor:
        return ops.grouped_linear(self.weight.admit(x), self.weight, self.width)


class Embedding(Layer):
    def __init__(self, table: ops.Matrix, scale: float = 1.0) -> None:
        super().__init__()
        self.table, self.scale = table, scale

    def forward(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.embedding(ids, self.table, self.scale, residual)

    def own_cost(self, work: Work) -> Cost:
        return Cost(work.tokens * self.table.inputs * self.table.dtype.itemsize)


def keep_bias(weights: Weights, bias: Tensor) -> Tensor:
    return weights.keep(pad(bias, (0, -len(bias) % PANEL)))


def _combined(
    weights: Weights, inputs: int, parts: Mapping[str, int], bias: bool, combine: Callable[..., Rows]
) -> tuple[ops.Matrix, Tensor | None]:
    matrix = weights.matrix(combine(*((weights / name).rows("weight", size, inputs) for name, size in parts.items())))
    if not bias:
        return matrix, None
    columns = (Rows.of((weights / name).small("bias", size)[:, None]) for name, size in parts.items())
    return matrix, keep_bias(weights, combine(*columns).whole()[:, 0])
