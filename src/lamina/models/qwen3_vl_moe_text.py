"""The text model of Qwen3-VL with experts: Qwen3-MoE, whose experts are published stacked and transposed."""

from lamina.layers.experts import load_experts
from lamina.layers.weights import Weights
from lamina.models.qwen3_moe import Qwen3MoE
from lamina.ops import AttentionWindow, Experts, Routing


class Qwen3VLMoE(Qwen3MoE):
    def routing(self) -> Routing:
        return Routing(self.config.num_experts, self.config.num_experts_per_tok)

    def experts(self, weights: Weights) -> Experts:
        count = self.config.num_experts
        hidden = self.hidden_size
        width = self.config.moe_intermediate_size
        shapes = weights.shape_of("gate_up_proj"), weights.shape_of("down_proj")
        transposed = shapes == ((count, hidden, 2 * width), (count, width, hidden))
        return load_experts(weights, count, hidden, self.gating(width), transposed)

    def window(self, index: int) -> AttentionWindow:
        return AttentionWindow()


FAMILY = Qwen3VLMoE
