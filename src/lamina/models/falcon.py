"""Falcon: a fused QKV matrix ordered by KV head; RoPE or ALiBi; usually a parallel block."""

from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Attention, Heads, head_dim_of
from lamina.layers.embedding import embedding_and_head
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.weights import Weights
from lamina.models.base import Block, Decoder, ParallelBlock
from lamina.ops import Scoring


class Falcon:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden_size = config.hidden_size
        self.num_heads = config.num_attention_heads
        self.head_dim = head_dim_of(self.hidden_size, self.num_heads)
        if config.new_decoder_architecture:
            self.num_kv_heads = config.num_kv_heads
        else:
            self.num_kv_heads = 1 if config.multi_query else self.num_heads
        if config.new_decoder_architecture and not config.parallel_attn:
            raise UnsupportedModelError("new_decoder_architecture without parallel_attn")
        self.rope = None
        if not config.alibi:
            self.rope = Rope.full(config.rope_parameters, self.head_dim, config.max_position_embeddings)

    def build(self, weights: Weights) -> Decoder:
        config = self.config
        base = weights.base_model("transformer")
        embedding, head = embedding_and_head(
            base / "word_embeddings",
            weights / "lm_head",
            config.vocab_size,
            self.hidden_size,
            config.tie_word_embeddings,
        )
        layers = base.layers("h", config.num_hidden_layers, self.block)
        return Decoder(embedding, layers, self.norm(base / "ln_f"), head)

    def block(self, weights: Weights, index: int) -> Block:
        config = self.config
        attention = self.attention(weights / "self_attention")
        names = ("dense_h_to_4h", "dense_4h_to_h")
        mlp = MLP.plain(
            weights / "mlp", names, self.hidden_size, config.ffn_hidden_size, config.activation, config.bias
        )
        if config.new_decoder_architecture and config.num_ln_in_parallel_attn != 1:
            return ParallelBlock(self.norm(weights / "ln_attn"), attention, self.norm(weights / "ln_mlp"), mlp)
        input_norm = self.norm(weights / "input_layernorm")
        if config.parallel_attn:
            return ParallelBlock(input_norm, attention, None, mlp)
        return Block(input_norm, attention, self.norm(weights / "post_attention_layernorm"), mlp)

    def norm(self, weights: Weights) -> Norm:
        return Norm.layer(weights, self.hidden_size, self.config.layer_norm_epsilon)

    def attention(self, weights: Weights) -> Attention:
        heads = Heads(weights.sharding.attention, self.num_heads, self.num_kv_heads, self.head_dim)
        bias = self.config.bias
        qkv_size = (self.num_heads + 2 * self.num_kv_heads) * self.head_dim
        qkv = Linear.load(
            weights / "query_key_value", self.hidden_size, qkv_size, bias, arrange=partial(_to_qkv, heads)
        )
        out = heads.out_proj(weights / "dense", self.hidden_size, bias)
        slopes = alibi_slopes(self.num_heads)[heads.local] if self.config.alibi else None
        return Attention(qkv, out, heads, Scoring(self.head_dim**-0.5, alibi_slopes=slopes), self.rope)


def _to_qkv(heads: Heads, matrix: LazyTensor) -> LazyTensor:
    """The checkpoint has, for each KV head in turn, its query heads, its key and its value."""
    by_kv_head = matrix.split_rows(heads.num_kv_heads)
    queries = heads.num_heads // heads.num_kv_heads

    def gather(kept_heads: range) -> LazyTensor:
        return concat_rows(*(part.slice_rows(kept_heads, heads.head_dim) for part in by_kv_head))

    q = gather(range(queries))
    k = gather(range(queries, queries + 1))
    v = gather(range(queries + 1, queries + 2))
    return heads.local_qkv(q, k, v)


def alibi_slopes(num_heads: int) -> Tensor:
    """Those for the power of two below, and then every other one of those for the power above."""
    power = 1 << (num_heads.bit_length() - 1)
    first = torch.tensor(2 ** (-8 / power), dtype=torch.float32) ** torch.arange(1, power + 1)
    rest = torch.tensor(2 ** (-4 / power), dtype=torch.float32) ** (2 * torch.arange(num_heads - power) + 1)
    return torch.cat([first, rest])


FAMILY = Falcon
