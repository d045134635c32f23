"""Gemma 3: Gemma 2 with a norm on each query and key head, and a RoPE for each kind of layer."""

from functools import cached_property

from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.weights import Weights
from lamina.models.gemma2 import Gemma2
from lamina.ops import Scoring


class Gemma3(Gemma2):
    @cached_property
    def ropes(self) -> dict[str, Rope]:
        config = self.config
        return {
            layer_type: Rope.full(config.rope_parameters[layer_type], self.head_dim, config.max_position_embeddings)
            for layer_type in set(config.layer_types)
        }

    def rope_for_layer(self, index: int) -> Rope:
        return self.ropes[self.config.layer_types[index]]

    def qk_norms(self, weights: Weights, index: int) -> tuple[Norm, Norm]:
        return self.norm(weights / "q_norm", self.head_dim), self.norm(weights / "k_norm", self.head_dim)

    def scoring(self) -> Scoring:
        return Scoring(super().scoring().scale)  # Its config keeps attn_logit_softcapping, but the model has no cap.


FAMILY = Gemma3
