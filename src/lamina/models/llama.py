"""Llama: pre-norm blocks of grouped-query attention with RoPE, and a gated MLP."""

from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from lamina.checkpoint.weights import Weights
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.attention import Attention, Heads
from lamina.layers.linear import Embedding, activation_named
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.vocabulary import embedding_and_head
from lamina.models.base import Block, Decoder
from lamina.ops import AttentionWindow, Gating, Scoring


class Llama:
    """Builds the model. A family that differs in a detail overrides the method for it."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden = config.hidden_size
        self.heads = config.num_attention_heads
        self.head_dim = getattr(config, "head_dim", None) or self.hidden // self.heads

    def build(self, weights: Weights) -> Decoder:
        body = weights.base("model")
        embedding, head = self.ends(weights, body)
        layers = body.layers("layers", self.config.num_hidden_layers, self.block)
        return Decoder(embedding, layers, self.norm(body / "norm"), head)

    def ends(self, weights: Weights, body: Weights) -> tuple[Embedding, nn.Module]:
        vocab, tied = self.config.vocab_size, self.config.tie_word_embeddings
        return embedding_and_head(body / "embed_tokens", weights / "lm_head", vocab, self.hidden, tied)

    def block(self, weights: Weights, index: int) -> Block:
        return Block(
            self.norm(weights / "input_layernorm"),
            self.attention(weights / "self_attn", index),
            self.norm(weights / "post_attention_layernorm"),
            self.mlp(self.mlp_weights(weights), index),
        )

    def norm(self, weights: Weights, width: int | None = None) -> Norm:
        return Norm.rms(weights, width or self.hidden, self.config.rms_norm_eps)

    def attention(self, weights: Weights, index: int) -> Any:
        heads = Heads(weights.sharding.attention, self.heads, self.config.num_key_value_heads, self.head_dim)
        return Attention(
            heads.qkv(weights, self.hidden, self.attention_bias()),
            heads.out(weights / "o_proj", self.hidden, self.out_bias()),
            heads,
            self.scoring(),
            self.rope_of(index),
            self.reach(index),
            self.head_norms(weights, index),
        )

    def mlp_weights(self, layer: Weights) -> Weights:
        return layer / "mlp"

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        return MLP.gated(weights, self.hidden, self.gating(self.config.intermediate_size), self.mlp_bias())

    def gating(self, width: int, activation: str | None = None) -> Gating:
        return Gating(activation_named(activation or self.config.hidden_act), width)

    @cached_property
    def rope(self) -> Rope:
        return Rope.whole(self.config.rope_parameters, self.head_dim, self.config.max_position_embeddings)

    def rope_of(self, index: int) -> Rope | None:
        return self.rope

    def head_norms(self, weights: Weights, index: int) -> tuple[Norm, Norm] | None:
        return None

    def scoring(self) -> Scoring:
        return Scoring(self.head_dim**-0.5)

    def reach(self, index: int) -> AttentionWindow:
        return AttentionWindow()

    def attention_bias(self) -> bool:
        return self.config.attention_bias

    def out_bias(self) -> bool:
        return self.attention_bias()

    def mlp_bias(self) -> bool:
        return self.config.mlp_bias


def reach_by_layer_type(config: PreTrainedConfig, index: int) -> AttentionWindow:
    """For a family whose `layer_types` mix full attention with sliding or chunked."""
    kind = config.layer_types[index]
    if kind == "full_attention":
        return AttentionWindow()
    if kind == "chunked_attention" and getattr(config, "attention_chunk_size", None):
        return AttentionWindow(chunk=config.attention_chunk_size)
    if kind != "sliding_attention":
        raise UnsupportedModelError(f"the layer type {kind!r}")
    if config.sliding_window is None:
        raise CheckpointError(f"the config makes layer {index} a sliding one, but has no sliding_window in use")
    return AttentionWindow(window=config.sliding_window)


FAMILY = Llama
