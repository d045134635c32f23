"""Gemma 3: Gemma 2 with a norm on each query and key head, and a RoPE for each kind of layer."""

from functools import cached_property

from lamina.checkpoint.weights import Weights
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.models.gemma2 import Gemma2
from lamina.ops import Scoring


class Gemma3(Gemma2):
    @cached_property
    def ropes(self) -> dict[str, Rope]:
        parameters, length = self.config.rope_parameters, self.config.max_position_embeddings
        return {kind: Rope.whole(parameters[kind], self.head_dim, length) for kind in {*self.config.layer_types}}

    def rope_of(self, index: int) -> Rope:
        return self.ropes[self.config.layer_types[index]]

    def head_norms(self, weights: Weights, index: int) -> tuple[Norm, Norm]:
        return self.norm(weights / "q_norm", self.head_dim), self.norm(weights / "k_norm", self.head_dim)

    def scoring(self) -> Scoring:
        return Scoring(super().scoring().scale)  # Its config keeps attn_logit_softcapping, but the model has no cap.


FAMILY = Gemma3
