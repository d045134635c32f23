"""Qwen3-MoE: Qwen3 with a mixture of experts in some layers or all."""

from torch import nn

from lamina.layers.moe import MoE, Router, load_experts
from lamina.layers.weights import Weights
from lamina.models.qwen3 import Qwen3
from lamina.ops import AttentionWindow, Routing


class Qwen3MoE(Qwen3):
    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return super().mlp(weights, index)
        routing = Routing(config.num_experts, config.num_experts_per_tok, renormalize=config.norm_topk_prob)
        gating = self.gating(config.moe_intermediate_size)
        experts = load_experts(weights / "experts", routing.num_experts, self.hidden_size, gating)
        return MoE(Router.load(weights / "gate", self.hidden_size, routing), experts, weights.sharding.mlp)

    def window(self, index: int) -> AttentionWindow:
        return AttentionWindow(sliding=self.config.sliding_window)


FAMILY = Qwen3MoE
