"""The feed-forward block."""

from torch import Tensor

from lamina.checkpoint.weights import Weights
from lamina.layers.cost import Layer
from lamina.layers.linear import GatedLinear, Linear, activation_named
from lamina.ops import ForwardBatch, Gating


class MLP(Layer):
    def __init__(self, up: Linear | GatedLinear, down: Linear) -> None:
        super().__init__()
        self.up, self.down = up, down

    @classmethod
    def gated(cls, weights: Weights, hidden: int, gating: Gating, bias: bool = False) -> "MLP":
        ranks = weights.sharding.mlp
        own = ranks.share_width(gating.width)
        up = GatedLinear(weights, hidden, gating, own, bias)
        return cls(up, Linear.summed(weights / "down_proj", ranks, own, gating.width, hidden, bias))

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
        ranks, activation = weights.sharding.mlp, activation_named(activation)
        own = ranks.share_width(width)
        up = Linear.load(weights / names[0], hidden, width, bias, activation, transposed, lambda rows: rows.pick(own))
        return cls(up, Linear.summed(weights / names[1], ranks, own, width, hidden, bias, transposed))

    def forward(self, x: Tensor, step: ForwardBatch, residual: Tensor | None = None) -> Tensor:
        return self.down(self.up(x), residual)
