"""Llama 4: chunked layers with RoPE between full ones without it, and experts beside a shared one."""

from dataclasses import replace
from functools import cached_property

from torch import nn

from lamina.checkpoint.weights import Weights
from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Attention
from lamina.layers.mlp import MLP
from lamina.layers.moe import MoE, Router, load_experts
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.models.llama import Llama, reach_by_layer_type
from lamina.ops import AttentionWindow, Routing


class Llama4(Llama):
    @cached_property
    def rope(self) -> Rope:
        return Rope.whole(self.config.rope_parameters, self.head_dim, self.config.max_position_embeddings, True)

    def rope_of(self, index: int) -> Rope | None:
        return self.rope if self.config.no_rope_layers[index] else None  # Despite its name, 1 means RoPE.

    def attention(self, weights: Weights, index: int) -> Attention:
        attention = super().attention(weights, index)
        if self.config.attn_temperature_tuning and not attention.rope:
            attention.query_growth = self.config.attn_scale, self.config.floor_scale
        return attention

    def head_norms(self, weights: Weights, index: int) -> tuple[Norm, Norm] | None:
        if not (self.config.use_qk_norm and self.rope_of(index)):
            return None
        if self.rope.frequencies.scale != 1:  # The norm follows RoPE, and can go first only if that keeps lengths.
            raise UnsupportedModelError("use_qk_norm with a RoPE that has an attention factor")
        return Norm.plain(self.config.rms_norm_eps), Norm.plain(self.config.rms_norm_eps)

    def reach(self, index: int) -> AttentionWindow:
        return reach_by_layer_type(self.config, index)

    def mlp_weights(self, layer: Weights) -> Weights:
        return layer / "feed_forward"

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        if index not in config.moe_layers:
            return MLP.gated(weights, self.hidden, self.gating(config.intermediate_size_mlp))
        routing = Routing(config.num_local_experts, config.num_experts_per_tok, "sigmoid", normalise=False)
        gating, separate = self.gating(config.intermediate_size), weights.has("experts.0.down_proj.weight")
        experts = load_experts(weights / "experts", routing.experts, self.hidden, gating, transposed=not separate)
        shared = MLP.gated(weights / "shared_expert", self.hidden, gating)
        return MoE(
            Router(weights / "router", self.hidden, routing),
            replace(experts, weigh_input=True),
            weights.sharding.mlp,
            shared,
        )


FAMILY = Llama4
