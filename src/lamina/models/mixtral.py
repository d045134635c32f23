"""Mixtral: Mistral with a mixture of experts for each MLP."""

from lamina.layers.experts import load_experts
from lamina.layers.moe import MoE, Router
from lamina.layers.weights import Weights
from lamina.models.mistral import Mistral
from lamina.ops import Routing


class Mixtral(Mistral):
    def mlp_weights(self, layer: Weights) -> Weights:
        return layer.first_present("block_sparse_moe", "mlp")

    def mlp(self, weights: Weights, index: int) -> MoE:
        routing = Routing(self.config.num_local_experts, self.config.num_experts_per_tok)
        gating = self.gating(self.config.intermediate_size)
        experts = load_experts(weights / "experts", routing.num_experts, self.hidden_size, gating)
        return MoE(Router.load(weights / "gate", self.hidden_size, routing), experts, weights.sharding.mlp)


FAMILY = Mixtral
