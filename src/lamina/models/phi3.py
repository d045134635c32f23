"""Phi-3 and Phi-4: Mistral with its projections stored fused, and RoPE on some or all of a head's channels."""

from functools import cached_property

from torch import nn

from lamina.layers.attention import Attention, Heads
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP
from lamina.layers.rope import Rope
from lamina.layers.sections import sections
from lamina.layers.weights import Weights
from lamina.models.mistral import Mistral


class Phi3(Mistral):
    @cached_property
    def rope(self) -> Rope:
        return Rope(self.config.rope_parameters, self.head_dim, self.config.max_position_embeddings)

    def attention(self, weights: Weights, index: int) -> Attention:
        heads = Heads(weights.sharding.attention, self.num_heads, self.config.num_key_value_heads, self.head_dim)
        sizes = [count * self.head_dim for count in (heads.num_heads, heads.num_kv_heads, heads.num_kv_heads)]
        qkv = Linear.load(
            weights / "qkv_proj",
            self.hidden_size,
            sum(sizes),
            arrange=lambda matrix: heads.local_qkv(*sections(matrix, sizes)),
        )
        out = heads.out_proj(weights / "o_proj", self.hidden_size, bias=False)
        return Attention(qkv, out, heads, self.scoring(), self.rope, self.window(index))

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        gating = self.gating(self.config.intermediate_size)
        return MLP.gated(weights, self.hidden_size, gating, names=("gate_up_proj", "down_proj"))


FAMILY = Phi3
