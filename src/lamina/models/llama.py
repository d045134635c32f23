"""Llama: pre-norm blocks of grouped-query attention (GQA) with RoPE, and a gated MLP."""

from functools import cached_property
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.attention import Attention, Heads
from lamina.layers.embedding import Embedding, embedding_and_head
from lamina.layers.linear import activation_named
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.weights import Weights
from lamina.models.base import Block, Decoder
from lamina.ops import AttentionWindow, Gating, Scoring


class Llama:
    """Builds the model. A family that differs in a detail overrides the method for it."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden_size = config.hidden_size
        self.num_heads = config.num_attention_heads
        self.head_dim = getattr(config, "head_dim", None) or self.hidden_size // self.num_heads

    def build(self, weights: Weights) -> Decoder:
        base = weights.base_model("model")
        embedding, head = self.embedding_and_head(weights, base)
        layers = base.layers("layers", self.config.num_hidden_layers, self.block)
        return Decoder(embedding, layers, self.norm(base / "norm"), head)

    def embedding_and_head(self, weights: Weights, base: Weights) -> tuple[Embedding, nn.Module]:
        vocab_size = self.config.vocab_size
        tied = self.config.tie_word_embeddings
        return embedding_and_head(base / "embed_tokens", weights / "lm_head", vocab_size, self.hidden_size, tied)

    def block(self, weights: Weights, index: int) -> Block:
        return Block(
            self.norm(weights / "input_layernorm"),
            self.attention(weights / "self_attn", index),
            self.norm(weights / "post_attention_layernorm"),
            self.mlp(self.mlp_weights(weights), index),
        )

    def norm(self, weights: Weights, size: int | None = None) -> Norm:
        return Norm.rms(weights, size or self.hidden_size, self.config.rms_norm_eps)

    def attention(self, weights: Weights, index: int) -> Any:
        heads = Heads(weights.sharding.attention, self.num_heads, self.config.num_key_value_heads, self.head_dim)
        return Attention(
            heads.qkv_proj(weights, self.hidden_size, self.attention_bias()),
            heads.out_proj(weights / "o_proj", self.hidden_size, self.out_bias()),
            heads,
            self.scoring(),
            self.rope_for_layer(index),
            self.window(index),
            self.qk_norms(weights, index),
        )

    def mlp_weights(self, layer: Weights) -> Weights:
        return layer / "mlp"

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        return MLP.gated(weights, self.hidden_size, self.gating(self.config.intermediate_size), self.mlp_bias())

    def gating(self, width: int, activation: str | None = None) -> Gating:
        return Gating(activation_named(activation or self.config.hidden_act), width)

    @cached_property
    def rope(self) -> Rope:
        return Rope.full(self.config.rope_parameters, self.head_dim, self.config.max_position_embeddings)

    def rope_for_layer(self, index: int) -> Rope | None:
        return self.rope

    def qk_norms(self, weights: Weights, index: int) -> tuple[Norm, Norm] | None:
        return None

    def scoring(self) -> Scoring:
        return Scoring(self.head_dim**-0.5)

    def window(self, index: int) -> AttentionWindow:
        return AttentionWindow()

    def attention_bias(self) -> bool:
        return self.config.attention_bias

    def out_bias(self) -> bool:
        return self.attention_bias()

    def mlp_bias(self) -> bool:
        return self.config.mlp_bias


def window_by_layer_type(config: PreTrainedConfig, index: int) -> AttentionWindow:
    """For a family whose `layer_types` mix full attention with sliding or chunked."""
    layer_type = config.layer_types[index]
    if layer_type == "full_attention":
        return AttentionWindow()
    if layer_type == "chunked_attention" and getattr(config, "attention_chunk_size", None):
        return AttentionWindow(chunk=config.attention_chunk_size)
    if layer_type != "sliding_attention":
        raise UnsupportedModelError(f"the layer type {layer_type!r}")
    if config.sliding_window is None:
        raise CheckpointError(f"the config makes layer {index} a sliding one, but has no sliding_window in use")
    return AttentionWindow(sliding=config.sliding_window)


FAMILY = Llama
