"""Llama: pre-norm blocks of grouped-query attention with RoPE, and a gated MLP."""

from torch import nn
from transformers import PreTrainedConfig

from lamina.cache import AttentionSpec
from lamina.checkpoint.weights import Weights
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.attention import Attention
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.vocabulary import embedding_and_head
from lamina.models.base import Block, Decoder
from lamina.ops import Reach, Scoring


class Llama:
    """Builds the model. A family that differs in a detail overrides the method for it."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden = config.hidden_size
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim = getattr(config, "head_dim", None) or self.hidden // self.heads
        if self.heads % self.kv_heads:
            raise CheckpointError(f"the config's {self.kv_heads} KV heads do not divide its {self.heads} heads")
        self.rope = self.make_rope()

    def build(self, weights: Weights) -> Decoder:
        config, body = self.config, weights.base("model")
        embedding, head = embedding_and_head(
            body / "embed_tokens", weights / "lm_head", config.vocab_size, self.hidden, config.tie_word_embeddings
        )
        layers = [self.block(body / "layers" / index, index) for index in range(config.num_hidden_layers)]
        return Decoder(embedding, layers, self.norm(body / "norm"), head)

    def block(self, weights: Weights, index: int) -> Block:
        return Block(
            self.norm(weights / "input_layernorm"),
            self.attention(weights / "self_attn", index),
            self.norm(weights / "post_attention_layernorm"),
            self.mlp(weights / "mlp", index),
        )

    def norm(self, weights: Weights, width: int | None = None) -> Norm:
        return Norm.rms(weights, width or self.hidden, self.config.rms_norm_eps)

    def attention(self, weights: Weights, index: int) -> Attention:
        width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        return Attention(
            Linear.fused(weights, self.hidden, parts, self.attention_bias()),
            Linear.load(weights / "o_proj", width, self.hidden, self.out_bias()),
            self.heads,
            AttentionSpec(self.kv_heads, self.head_dim, self.head_dim, self.reach(index)),
            self.scoring(),
            self.rope_of(index),
            self.head_norms(weights, index),
        )

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        return MLP.gated(weights, self.hidden, self.config.intermediate_size, self.config.hidden_act, self.mlp_bias())

    def make_rope(self) -> Rope:
        rope = Rope(self.config.rope_parameters, self.head_dim, self.config.max_position_embeddings)
        if 2 * len(rope.frequencies.fixed) != self.head_dim:
            raise UnsupportedModelError("partial_rotary_factor")
        return rope

    def rope_of(self, index: int) -> Rope | None:
        return self.rope

    def head_norms(self, weights: Weights, index: int) -> tuple[Norm, Norm] | None:
        return None

    def scoring(self) -> Scoring:
        return Scoring(self.head_dim**-0.5)

    def reach(self, index: int) -> Reach:
        return Reach()

    def attention_bias(self) -> bool:
        return self.config.attention_bias

    def out_bias(self) -> bool:
        return self.attention_bias()

    def mlp_bias(self) -> bool:
        return self.config.mlp_bias


def reach_by_layer_type(config: PreTrainedConfig, index: int) -> Reach:
    """For a family whose `layer_types` mix full and sliding attention."""
    kind = config.layer_types[index]
    if kind == "full_attention":
        return Reach()
    if kind != "sliding_attention":
        raise UnsupportedModelError(f"the layer type {kind!r}")
    if config.sliding_window is None:
        raise CheckpointError(f"the config makes layer {index} a sliding one, but has no sliding_window in use")
    return Reach(window=config.sliding_window)


FAMILY = Llama
