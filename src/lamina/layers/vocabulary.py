"""A model's two ends: the token embedding and the head, which may be one matrix."""

from dataclasses import replace

import torch

from lamina.checkpoint.weights import Weights
from lamina.layers.linear import Embedding, Linear, keep_bias


def embedding_and_head(
    embedding: Weights, head: Weights, vocab: int, hidden: int, tied: bool, bias: bool = False
) -> tuple[Embedding, Linear]:
    # A tied checkpoint may hold either copy or both. Like transformers, leave two that differ apart.
    only_head = tied and head.has("weight") and not embedding.has("weight")
    table_rows = (head if only_head else embedding).used_as("table").rows("weight", vocab, hidden)
    one_copy = tied and not head.has("weight")
    head_rows = (embedding if one_copy else head).used_as("head").rows("weight", vocab, hidden)
    head_rows = replace(head_rows, names=(head.prefix.removesuffix("."),))
    shared = tied and (one_copy or only_head or all(map(torch.equal, table_rows.blocks(), head_rows.blocks())))
    head_matrix = head.matrix(head_rows)
    table = head_matrix if shared else embedding.matrix(table_rows)
    return Embedding(table), Linear(head_matrix, keep_bias(head, head.small("bias", vocab)) if bias else None)
