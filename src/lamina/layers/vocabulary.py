"""A model's two ends: the token embedding and the head, which may be one matrix."""

import torch

from lamina.checkpoint.rows import Rows
from lamina.checkpoint.weights import Weights
from lamina.layers.linear import Embedding, Linear, keep_bias
from lamina.ops.matrix import BLOCK_WEIGHTS


def embedding_and_head(
    embedding: Weights, head: Weights, vocab: int, hidden: int, tied: bool, scale: float = 1.0, bias: bool = False
) -> tuple[Embedding, Linear]:
    # A tied checkpoint may hold either copy or both. Like transformers, leave two that differ apart.
    only_head = tied and head.has("weight") and not embedding.has("weight")
    table_rows = (head if only_head else embedding).rows("weight", vocab, hidden)
    head_rows = head.rows("weight", vocab, hidden) if not tied or head.has("weight") else table_rows
    shared = tied and (head_rows is table_rows or only_head or _equal(table_rows, head_rows))
    head_matrix = head.matrix(head_rows)
    table = head_matrix if shared else embedding.matrix(table_rows)
    return Embedding(table, scale), Linear(head_matrix, keep_bias(head, head.small("bias", vocab)) if bias else None)


def _equal(a: Rows, b: Rows) -> bool:
    size = max(1, BLOCK_WEIGHTS // a.inputs)
    blocks = ((start, min(start + size, a.outputs)) for start in range(0, a.outputs, size))
    return all(torch.equal(a.read(*block), b.read(*block)) for block in blocks)
