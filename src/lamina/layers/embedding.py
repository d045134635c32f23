"""The token embedding and the LM head, which may be tied."""

from dataclasses import replace

import torch
from torch import Tensor

from lamina import ops
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear
from lamina.layers.weights import Weights


class Embedding(Layer):
    def __init__(self, table: ops.PackedWeight, scale: float = 1.0) -> None:
        super().__init__()
        self.table = table
        self.scale = scale

    def forward(self, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.embedding(ids, self.table, self.scale, residual)

    def own_cost(self, work: Work) -> Cost:
        length, dtype = self.table.scheme.row_layout(self.table.in_features)["codes"]
        return Cost(work.tokens * length * dtype.itemsize)


def embedding_and_head(
    embedding: Weights, head: Weights, vocab_size: int, hidden_size: int, tied: bool, bias: bool = False
) -> tuple[Embedding, Linear]:
    # A tied checkpoint may hold either copy or both. As in transformers, two that differ are not tied.
    has_only_head = tied and head.has("weight") and not embedding.has("weight")
    lacks_head = tied and not head.has("weight")
    table = (head if has_only_head else embedding).with_role("embedding").matrix("weight", vocab_size, hidden_size)
    projection = (embedding if lacks_head else head).with_role("head").matrix("weight", vocab_size, hidden_size)
    projection = replace(projection, names=(head.prefix.removesuffix("."),))
    is_shared = has_only_head or lacks_head
    if tied and not is_shared:
        is_shared = all(map(torch.equal, table.float_blocks(), projection.float_blocks()))
    head_weight = head.with_role("head").create_weight(projection)
    table_weight = head_weight if is_shared else embedding.create_weight(table)
    head_bias = head.register(head.tensor("bias", vocab_size)) if bias else None
    return Embedding(table_weight), Linear(head_weight, head_bias)
