"""Qwen3.5 with a mixture of experts in each layer, beside a shared one that has a gate."""

from torch import nn

from lamina.layers.experts import load_experts
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP
from lamina.layers.moe import MoE, Router
from lamina.layers.weights import Weights
from lamina.models.qwen3_5_text import Qwen35
from lamina.ops import Routing


class Qwen35MoE(Qwen35):
    sizes = (*Qwen35.sizes, "shared_expert_intermediate_size")

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        hidden = self.hidden_size
        return MoE(
            Router.load(weights / "gate", hidden, self.routing()),
            load_experts(weights / "experts", config.num_experts, hidden, self.gating(config.moe_intermediate_size)),
            weights.sharding.mlp,
            MLP.gated(weights / "shared_expert", hidden, self.gating(config.shared_expert_intermediate_size)),
            Linear.load((weights / "shared_expert_gate").with_role("float32"), hidden, 1),
        )

    def routing(self) -> Routing:
        return Routing(self.config.num_experts, self.config.num_experts_per_tok)


FAMILY = Qwen35MoE
