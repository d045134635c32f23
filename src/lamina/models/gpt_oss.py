"""gpt-oss: attention with sinks, every other layer sliding; and experts with biases and a clamped GLU."""

import torch
from torch import nn

from lamina import ops
from lamina.checkpoint.lazy import LazyTensor
from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Attention, Heads
from lamina.layers.experts import open_experts, stack_experts
from lamina.layers.moe import MoE, Router
from lamina.layers.weights import Weights
from lamina.models.llama import Llama, window_by_layer_type
from lamina.ops.pointwise import QUICK_GELU_SLOPE


class GptOss(Llama):
    def attention(self, weights: Weights, index: int) -> Attention:
        heads = Heads(weights.sharding.attention, self.num_heads, self.config.num_key_value_heads, self.head_dim)
        sinks = weights.register(weights.tensor("sinks", self.num_heads)[heads.local])
        return Attention(
            heads.qkv_proj(weights, self.hidden_size, self.config.attention_bias),
            heads.out_proj(weights / "o_proj", self.hidden_size, self.config.attention_bias),
            heads,
            ops.Scoring(self.head_dim**-0.5, sinks=sinks),
            self.rope,
            window_by_layer_type(self.config, index),
        )

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        if getattr(config, "swiglu_alpha", QUICK_GELU_SLOPE) != QUICK_GELU_SLOPE:
            raise UnsupportedModelError(f"swiglu_alpha={config.swiglu_alpha}")
        routing = ops.Routing(config.num_local_experts, config.num_experts_per_tok)
        router = Router.load(weights / "router", self.hidden_size, routing, has_logit_bias=True)
        gating = ops.Gating("quick_gelu", config.intermediate_size, getattr(config, "swiglu_limit", 7.0), up_offset=1.0)
        return MoE(router, self.experts((weights / "experts").with_role("expert"), gating), weights.sharding.mlp)

    def experts(self, weights: Weights, gating: ops.Gating) -> ops.Experts:
        count = self.config.num_local_experts
        hidden = self.hidden_size
        width = gating.width
        down_bias = weights.tensor("down_proj_bias", count, hidden)
        if weights.has("up_proj_bias"):  # A GGUF has gate and up apart.
            bias = torch.stack([weights.tensor(f"{name}_proj_bias", count, width) for name in ("gate", "up")], dim=1)
            return stack_experts(weights, open_experts(weights, count, hidden, width), gating, (bias, down_bias))

        def projections(index: int) -> list[LazyTensor]:
            gate_up = weights.matrix("gate_up_proj", 2 * width, hidden, transposed=True, stack=(index, count))
            down = weights.matrix("down_proj", hidden, width, transposed=True, stack=(index, count))
            return [gate_up.alternate_rows(0), gate_up.alternate_rows(1), down]

        bias = weights.tensor("gate_up_proj_bias", count, 2 * width).view(count, width, 2).mT
        return stack_experts(weights, weights.experts(count, projections), gating, (bias, down_bias))


FAMILY = GptOss
