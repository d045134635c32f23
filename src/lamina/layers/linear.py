"""Layers that own a matrix."""

from collections.abc import Callable, Mapping

from torch import Tensor
from torch.nn.functional import pad

from lamina import ops
from lamina.checkpoint.rows import Rows, gated, stacked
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


class Linear(Layer):
    def __init__(self, weight: ops.Matrix, bias: Tensor | None = None, activation: str = "identity") -> None:
        super().__init__()
        self.weight, self.bias, self.activation = weight, bias, activation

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
    def fused(cls, weights: Weights, inputs: int, parts: Mapping[str, int], bias: bool = False) -> "Linear":
        """Several projections of one input, by name and width, with their outputs side by side."""
        return cls(*_combined(weights, inputs, parts, bias, stacked))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, self.activation, residual)

    def own_cost(self, work: Work) -> Cost:
        bias_bytes = 0 if self.bias is None else self.bias.nbytes
        return Cost(self.weight.nbytes + bias_bytes, 2 * work.tokens * self.weight.outputs * self.weight.inputs)


class GatedLinear(Layer):
    """activation(gate(x)) * up(x), in one pass over one matrix."""

    def __init__(self, weight: ops.Matrix, bias: Tensor | None, activation: str, width: int) -> None:
        super().__init__()
        self.weight, self.bias, self.activation, self.width = weight, bias, activation, width

    @classmethod
    def load(cls, weights: Weights, inputs: int, width: int, activation: str, bias: bool = False) -> "GatedLinear":
        parts = {"gate_proj": width, "up_proj": width}
        return cls(*_combined(weights, inputs, parts, bias, gated), activation, width)

    def forward(self, x: Tensor) -> Tensor:
        return ops.gated_linear(x, self.weight, self.bias, self.activation, self.width)

    def own_cost(self, work: Work) -> Cost:
        bias_bytes = 0 if self.bias is None else self.bias.nbytes
        return Cost(self.weight.nbytes + bias_bytes, 4 * work.tokens * self.width * self.weight.inputs)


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
