"""Qwen3.5 and later: Gated DeltaNet in most layers, and gated attention in the rest."""

from functools import partial

from torch import nn
from transformers import PreTrainedConfig

from lamina import ops
from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.errors import CheckpointError, UnsupportedModelError
from lamina.layers.attention import GatedAttention, Heads
from lamina.layers.embedding import embedding_and_head
from lamina.layers.linear import Linear, activation_named
from lamina.layers.mlp import MLP
from lamina.layers.norm import Norm
from lamina.layers.recurrent import GatedDeltaNet, ShortConv, load_recurrence
from lamina.layers.rope import Rope
from lamina.layers.sections import local_sections, sections_by_head
from lamina.layers.weights import Weights
from lamina.models.base import Block, Decoder


class Qwen35:
    sizes: tuple[str, ...] = (
        "linear_conv_kernel_dim",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "linear_num_key_heads",
        "linear_num_value_heads",
    )

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.hidden_size = config.hidden_size
        self.key_size = config.linear_num_key_heads * config.linear_key_head_dim
        self.value_size = config.linear_num_value_heads * config.linear_value_head_dim
        self.qkv_sizes = [self.key_size, self.key_size, self.value_size]
        self.rope = Rope(config.rope_parameters, config.head_dim, config.max_position_embeddings)
        if config.linear_num_value_heads % config.linear_num_key_heads:
            raise CheckpointError("the config's linear_num_key_heads do not divide its linear_num_value_heads")
        if not getattr(config, "attn_output_gate", True):
            raise UnsupportedModelError("attn_output_gate=false")
        if getattr(config, "output_gate_type", "swish") not in ("swish", "silu"):
            raise UnsupportedModelError(f"output_gate_type={config.output_gate_type}")

    def build(self, weights: Weights) -> Decoder:
        config = self.config
        base = weights.base_model("model")
        embedding, head = embedding_and_head(
            base / "embed_tokens", weights / "lm_head", config.vocab_size, self.hidden_size, config.tie_word_embeddings
        )
        layers = base.layers("layers", config.num_hidden_layers, self.block)
        return Decoder(embedding, layers, self.norm(base / "norm"), head)

    def block(self, weights: Weights, index: int) -> Block:
        layer_type = self.config.layer_types[index]
        mixer: nn.Module
        if layer_type == "linear_attention":
            mixer = self.delta_net(weights / "linear_attn")
        elif layer_type == "full_attention":
            mixer = self.attention(weights / "self_attn")
        else:
            raise UnsupportedModelError(f"the layer type {layer_type!r}")
        mlp = self.mlp(weights / "mlp", index)
        return Block(
            self.norm(weights / "input_layernorm"), mixer, self.norm(weights / "post_attention_layernorm"), mlp
        )

    def norm(self, weights: Weights, size: int | None = None) -> Norm:
        return Norm.zero_centered_rms(weights, size or self.hidden_size, self.config.rms_norm_eps)

    def delta_net(self, weights: Weights) -> GatedDeltaNet:
        config = self.config
        shard = weights.sharding.attention
        shard.split(config.linear_num_key_heads, "Gated DeltaNet key heads")  # Refuses ranks that would cut one.
        num_heads = config.linear_num_value_heads
        conv = ShortConv(
            weights / "conv1d",
            sum(self.qkv_sizes),
            config.linear_conv_kernel_dim,
            bias=False,
            activation=config.hidden_act,
            arrange=partial(local_sections, shard, self.qkv_sizes),
        )
        local_values = shard.split(self.value_size, "channels")
        return GatedDeltaNet(
            self.in_proj(weights),
            self.rates_proj(weights.with_role("float32")),  # It is tiny, and its errors would add up in the state.
            conv,
            load_recurrence(weights, num_heads, shard.split(num_heads, "heads")),
            Norm.rms(weights / "norm", config.linear_value_head_dim, config.rms_norm_eps),
            Linear.row_parallel(weights / "out_proj", shard, local_values, self.value_size, self.hidden_size),
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )

    def in_proj(self, weights: Weights) -> nn.Module:
        local = partial(local_sections, weights.sharding.attention)

        def arrange(qkv: LazyTensor, z: LazyTensor) -> LazyTensor:
            return concat_rows(local(self.qkv_sizes, qkv), local([z.rows], z))

        parts = {"in_proj_qkv": sum(self.qkv_sizes), "in_proj_z": self.value_size}
        return Linear.fused(weights, self.hidden_size, parts, arrange=arrange)

    def rates_proj(self, weights: Weights) -> nn.Module:
        num_heads = self.config.linear_num_value_heads
        local = weights.sharding.attention.split(num_heads, "heads")

        def arrange(b: LazyTensor, a: LazyTensor) -> LazyTensor:
            return concat_rows(b.slice_rows(local), a.slice_rows(local))

        return Linear.fused(weights, self.hidden_size, {"in_proj_b": num_heads, "in_proj_a": num_heads}, False, arrange)

    def attention(self, weights: Weights) -> GatedAttention:
        config = self.config
        dim = config.head_dim
        heads = Heads(weights.sharding.attention, config.num_attention_heads, config.num_key_value_heads, dim)

        def arrange(q: LazyTensor, k: LazyTensor, v: LazyTensor) -> LazyTensor:
            queries, gates = sections_by_head(heads.local, [dim, dim], q)
            return concat_rows(gates, queries, k.slice_rows(heads.local_kv, dim), v.slice_rows(heads.local_kv, dim))

        kv_size = heads.num_kv_heads * dim
        parts = {"q_proj": 2 * heads.num_heads * dim, "k_proj": kv_size, "v_proj": kv_size}
        return GatedAttention(
            Linear.fused(weights, self.hidden_size, parts, config.attention_bias, arrange),
            heads.out_proj(weights / "o_proj", self.hidden_size, config.attention_bias),
            heads,
            ops.Scoring(dim**-0.5),
            self.rope,
            qk_norms=(self.norm(weights / "q_norm", dim), self.norm(weights / "k_norm", dim)),
        )

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        return MLP.gated(weights, self.hidden_size, self.gating(self.config.intermediate_size))

    def gating(self, width: int) -> ops.Gating:
        return ops.Gating(activation_named(self.config.hidden_act), width)


FAMILY = Qwen35
