"""The feed-forward block: a column-parallel projection up, and a row-parallel one down."""

from collections.abc import Sequence

from torch import Tensor

from lamina.layers.cost import Layer
from lamina.layers.linear import GatedLinear, Linear, activation_named
from lamina.layers.weights import Weights
from lamina.ops import ForwardBatch, Gating

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")  # the same, in Mixtral and others


class MLP(Layer):
    def __init__(self, up: Linear | GatedLinear, down: Linear) -> None:
        super().__init__()
        self.up = up
        self.down = down

    @classmethod
    def gated(
        cls, weights: Weights, hidden_size: int, gating: Gating, bias: bool = False, names: Sequence[str] = PROJECTIONS
    ) -> "MLP":
        shard = weights.sharding.mlp
        local = shard.split_mlp(gating.width)
        up = GatedLinear(weights, names[:-1], hidden_size, gating, local, bias)
        down = Linear.row_parallel(weights / names[-1], shard, local, gating.width, hidden_size, bias)
        return cls(up, down)

    @classmethod
    def plain(
        cls,
        weights: Weights,
        names: tuple[str, str],  # of the two projections
        hidden_size: int,
        intermediate_size: int,
        activation: str,
        bias: bool,
        transposed: bool = False,
    ) -> "MLP":
        shard = weights.sharding.mlp
        activation = activation_named(activation)
        local = shard.split_mlp(intermediate_size)
        up = Linear.load(
            weights / names[0],
            hidden_size,
            intermediate_size,
            bias,
            activation,
            transposed,
            arrange=lambda matrix: matrix.slice_rows(local),
        )
        down = Linear.row_parallel(weights / names[1], shard, local, intermediate_size, hidden_size, bias, transposed)
        return cls(up, down)

    def forward(
        self, x: Tensor, batch: ForwardBatch, residual: Tensor | None = None, reduce_results: bool = True
    ) -> Tensor:
        return self.down(self.up(x), residual, reduce_results=reduce_results)
