"""Qwen3: Qwen2 with a norm on each query and key head."""

from lamina.layers.norm import Norm
from lamina.layers.weights import Weights
from lamina.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    def qk_norms(self, weights: Weights, index: int) -> tuple[Norm, Norm]:
        return self.norm(weights / "q_norm", self.head_dim), self.norm(weights / "k_norm", self.head_dim)

    def attention_bias(self) -> bool:
        return self.config.attention_bias

    def out_bias(self) -> bool:
        return self.config.attention_bias


FAMILY = Qwen3
