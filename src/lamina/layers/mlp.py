"""The feed-forward block."""

from torch import Tensor

from lamina.checkpoint.weights import Weights
from lamina.layers.cost import Layer
from lamina.layers.linear import GatedLinear, Linear, activation_named


class MLP(Layer):
    def __init__(self, up: Linear | GatedLinear, down: Linear) -> None:
        super().__init__()
        self.up, self.down = up, down

    @classmethod
    def gated(cls, weights: Weights, hidden: int, width: int, activation: str, bias: bool = False) -> "MLP":
        up = GatedLinear.load(weights, hidden, width, activation_named(activation), bias)
        return cls(up, Linear.load(weights / "down_proj", width, hidden, bias))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.up(x), residual)
