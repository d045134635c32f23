"""Falcon: one matrix of queries, keys and values grouped by KV head; RoPE or ALiBi; usually a parallel block."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lamina.checkpoint.lazy import LazyTensor, stacked
from lamina.checkpoint.weights import Weights
from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Attention, Heads, head_width
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.vocabulary import embedding_and_head
from lamina.models.base import Block, Decoder, ParallelBlock
from lamina.ops import Scoring


class Falcon:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.config, self.hidden, self.heads = config, config.hidden_size, config.num_attention_heads
        self.head_dim, self.is_new = head_width(self.hidden, self.heads), config.new_decoder_architecture
        self.kv_heads = config.num_kv_heads if self.is_new else 1 if config.multi_query else self.heads
        if self.is_new and not config.parallel_attn:
            raise UnsupportedModelError("new_decoder_architecture without parallel_attn")
        self.rope = (
            None if config.alibi else Rope.whole(config.rope_parameters, self.head_dim, config.max_position_embeddings)
        )

    def build(self, weights: Weights) -> Decoder:
        config, body = self.config, weights.base("transformer")
        embedding, head = embedding_and_head(
            body / "word_embeddings", weights / "lm_head", config.vocab_size, self.hidden, config.tie_word_embeddings
        )
        layers = body.layers("h", config.num_hidden_layers, self.block)
        return Decoder(embedding, layers, self.norm(body / "ln_f"), head)

    def block(self, weights: Weights, index: int) -> Block | ParallelBlock:
        config, attention = self.config, self.attention(weights / "self_attention")
        names = "dense_h_to_4h", "dense_4h_to_h"
        mlp = MLP.plain(weights / "mlp", names, self.hidden, config.ffn_hidden_size, config.activation, config.bias)
        if self.is_new and config.num_ln_in_parallel_attn != 1:
            return ParallelBlock(self.norm(weights / "ln_attn"), attention, self.norm(weights / "ln_mlp"), mlp)
        if config.parallel_attn:
            return ParallelBlock(self.norm(weights / "input_layernorm"), attention, None, mlp)
        return Block(
            self.norm(weights / "input_layernorm"), attention, self.norm(weights / "post_attention_layernorm"), mlp
        )

    def norm(self, weights: Weights) -> Norm:
        return Norm.layer(weights, self.hidden, self.config.layer_norm_epsilon)

    def attention(self, weights: Weights) -> Attention:
        heads, bias = Heads(weights.sharding.attention, self.heads, self.kv_heads, self.head_dim), self.config.bias
        width = (heads.count + 2 * heads.kv_count) * heads.dim
        qkv = Linear.load(weights / "query_key_value", self.hidden, width, bias, arrange=partial(ungrouped, heads))
        slopes = alibi_slopes(heads.count)[heads.own] if self.config.alibi else None
        out = heads.out(weights / "dense", self.hidden, bias)
        return Attention(qkv, out, heads, Scoring(heads.dim**-0.5, slopes=slopes), self.rope)


def ungrouped(heads: Heads, rows: LazyTensor) -> LazyTensor:
    size, groups = rows.outputs // heads.kv_count, rows.split(heads.kv_count)
    edges = 0, size - 2 * heads.dim, size - heads.dim, size  # of a group's queries, key and value
    return heads.pick(*(stacked(*(group.part(*span) for group in groups)) for span in pairwise(edges)))


def alibi_slopes(heads: int) -> Tensor:
    """Those of the power of two below, and then every other one of the power above."""
    count = 1 << heads.bit_length() - 1
    first = torch.tensor(2 ** (-8 / count)) ** torch.arange(1, count + 1)
    return torch.cat([first, torch.tensor(2 ** (-4 / count)) ** (2 * torch.arange(heads - count) + 1)])


FAMILY = Falcon
