"""Qwen3-Next: Qwen3.5's forerunner, whose Gated DeltaNet projections are fused and ordered by key head."""

from dataclasses import replace

from torch import nn

from lamina.checkpoint.joining import concat_rows
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP
from lamina.layers.sections import sections_by_head
from lamina.layers.weights import Weights
from lamina.models.qwen3_5_moe_text import Qwen35MoE
from lamina.ops import Routing


class Qwen3Next(Qwen35MoE):
    def in_proj(self, weights: Weights) -> nn.Module:
        if weights.has("in_proj_qkv.weight"):  # A GGUF has it as Qwen3.5 does.
            return super().in_proj(weights)
        return self.by_key_head(weights / "in_proj_qkvz", [*self.qkv_sizes, self.value_size])

    def rates_proj(self, weights: Weights) -> nn.Module:
        return self.by_key_head(weights / "in_proj_ba", [self.config.linear_num_value_heads] * 2)

    def by_key_head(self, weights: Weights, sizes: list[int]) -> Linear:
        num_heads = self.config.linear_num_key_heads
        local = weights.sharding.attention.split(num_heads, "heads")
        head_sizes = [size // num_heads for size in sizes]
        return Linear.load(
            weights,
            self.hidden_size,
            sum(sizes),
            arrange=lambda matrix: concat_rows(*sections_by_head(local, head_sizes, matrix)),
        )

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
            return MLP.gated(weights, self.hidden_size, self.gating(config.intermediate_size))
        return super().mlp(weights, index)

    def routing(self) -> Routing:
        return replace(super().routing(), renormalize=self.config.norm_topk_prob)


FAMILY = Qwen3Next
