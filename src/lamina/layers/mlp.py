"""The feed-forward block."""

from torch import Tensor

from lamina.checkpoint.weights import Weights
from lamina.layers.cost import Layer
from lamina.layers.linear import GatedLinear, Linear, activation_named
from lamina.ops import Gating, Step


class MLP(Layer):
    def __init__(self, up: Linear | GatedLinear, down: Linear) -> None:
        super().__init__()
        self.up, self.down = up, down

    @classmethod
    def gated(cls, weights: Weights, hidden: int, gating: Gating, bias: bool = False) -> "MLP":
        down = Linear.load(weights / "down_proj", gating.width, hidden, bias)
        return cls(GatedLinear(weights, hidden, gating, bias), down)

    @classmethod
    def plain(
        cls,
        weights: Weights,
        names: tuple[str, str],
        hidden: int,
        width: int,
        activation: str,
        bias: bool,
        transposed: bool = False,
    ) -> "MLP":
        up = Linear.load(weights / names[0], hidden, width, bias, activation_named(activation), transposed)
        return cls(up, Linear.load(weights / names[1], width, hidden, bias, transposed=transposed))

    def forward(self, x: Tensor, step: Step, residual: Tensor | None = None) -> Tensor:
        return self.down(self.up(x), residual)
