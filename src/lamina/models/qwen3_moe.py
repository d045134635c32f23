"""Qwen3-MoE: Qwen3 with a mixture of experts in some layers or all."""

from torch import nn

from lamina.layers.experts import load_experts
from lamina.layers.moe import MoE, Router
from lamina.layers.weights import Weights
from lamina.models.qwen3 import Qwen3
from lamina.ops import AttentionWindow, Experts, Routing


class Qwen3MoE(Qwen3):
    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return super().mlp(weights, index)
        router = Router.load(weights / "gate", self.hidden_size, self.routing())
        return MoE(router, self.experts(weights / "experts"), weights.sharding.mlp)

    def routing(self) -> Routing:
        return Routing(self.config.num_experts, self.config.num_experts_per_tok, renormalize=self.config.norm_topk_prob)

    def experts(self, weights: Weights) -> Experts:
        gating = self.gating(self.config.moe_intermediate_size)
        return load_experts(weights, self.config.num_experts, self.hidden_size, gating)

    def window(self, index: int) -> AttentionWindow:
        return AttentionWindow(sliding=self.config.sliding_window)


FAMILY = Qwen3MoE
