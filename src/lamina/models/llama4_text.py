"""Llama 4: chunked layers with RoPE between full ones without it, and experts beside a shared one."""

from dataclasses import replace
from functools import cached_property

from torch import nn

from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Attention
from lamina.layers.experts import load_experts
from lamina.layers.mlp import MLP
from lamina.layers.moe import MoE, Router
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.weights import Weights
from lamina.models.llama import Llama, window_by_layer_type
from lamina.ops import AttentionWindow, Routing


class Llama4(Llama):
    @cached_property
    def rope(self) -> Rope:
        return Rope.full(
            self.config.rope_parameters, self.head_dim, self.config.max_position_embeddings, interleaved=True
        )

    def rope_for_layer(self, index: int) -> Rope | None:
        return self.rope if self.config.no_rope_layers[index] else None  # Despite its name, 1 means RoPE.

    def attention(self, weights: Weights, index: int) -> Attention:
        attention = super().attention(weights, index)
        if self.config.attn_temperature_tuning and not attention.rope:
            attention.temperature_tuning = self.config.attn_scale, self.config.floor_scale
        return attention

    def qk_norms(self, weights: Weights, index: int) -> tuple[Norm, Norm] | None:
        if not (self.config.use_qk_norm and self.rope_for_layer(index)):
            return None
        # Llama 4 normalizes after RoPE. Doing it before is the same only if RoPE keeps the length of a vector.
        if self.rope.frequencies.attention_factor != 1:
            raise UnsupportedModelError("use_qk_norm with a RoPE that has an attention factor")
        return Norm.unweighted_rms(self.config.rms_norm_eps), Norm.unweighted_rms(self.config.rms_norm_eps)

    def window(self, index: int) -> AttentionWindow:
        return window_by_layer_type(self.config, index)

    def mlp_weights(self, layer: Weights) -> Weights:
        return layer / "feed_forward"

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        if index not in config.moe_layers:
            return MLP.gated(weights, self.hidden_size, self.gating(config.intermediate_size_mlp))
        routing = Routing(config.num_local_experts, config.num_experts_per_tok, "sigmoid", renormalize=False)
        gating = self.gating(config.intermediate_size)
        is_stacked = not weights.has("experts.0.down_proj.weight")  # Stacked experts are stored transposed.
        experts = load_experts(
            weights / "experts", routing.num_experts, self.hidden_size, gating, transposed=is_stacked
        )
        shared = MLP.gated(weights / "shared_expert", self.hidden_size, gating)
        return MoE(
            Router.load(weights / "router", self.hidden_size, routing),
            replace(experts, weights_on_input=True),
            weights.sharding.mlp,
            shared,
        )


FAMILY = Llama4
