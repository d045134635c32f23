"""Gemma 4's embedding of each token for one layer, which gates a small MLP."""

from torch import Tensor

from lamina import ops
from lamina.layers.cost import Layer
from lamina.layers.embedding import Embedding
from lamina.layers.linear import Linear
from lamina.layers.norm import Norm


class PerLayerEmbedding(Layer):
    def __init__(
        self, table: Embedding, projection: Linear, projection_norm: Norm, up: Linear, down: Linear, norm: Norm
    ) -> None:
        super().__init__()
        self.table = table
        self.projection = projection
        self.projection_norm = projection_norm
        self.up = up
        self.down = down
        self.norm = norm

    def forward(self, x: Tensor, embedded: Tensor, batch: ops.ForwardBatch) -> Tensor:
        """`embedded` is every token's main embedding, and x the residual stream of the wanted ones."""
        gates = self.table(batch.token_ids, residual=self.projection_norm(self.projection(embedded)))
        return self.norm(self.down(ops.gate(self.up(x), batch.wanted_rows(gates), "identity")), residual=x)
