"""DeepSeek-V3 and R1: latent attention, and experts chosen within the best groups, beside shared ones."""

from functools import cached_property, partial

from torch import nn

from lamina.checkpoint.weights import Weights
from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Heads
from lamina.layers.latent import LatentAttention
from lamina.layers.linear import GroupedLinear, Linear
from lamina.layers.mlp import MLP
from lamina.layers.moe import MoE, Router, load_experts
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope, yarn_gain
from lamina.models.llama import Llama
from lamina.ops import Routing, Scoring

LATENT_EPS = 1e-6  # The norms inside attention do not follow rms_norm_eps.


class DeepSeekV3(Llama):
    @cached_property
    def rope(self) -> Rope:
        c = self.config
        return Rope.whole(c.rope_parameters, c.qk_rope_head_dim, c.max_position_embeddings, c.rope_interleave)

    def attention(self, weights: Weights, index: int) -> nn.Module:
        c, rank, plain = self.config, self.config.kv_lora_rank, self.config.qk_nope_head_dim
        size = plain + c.v_head_dim
        both = (weights / "kv_b_proj").rows("weight", self.heads * size, rank)  # by head: its key's rows, its value's
        heads = Heads(weights.sharding.attention, self.heads, 1, c.v_head_dim)
        own = both.split(self.heads)[heads.own.start : heads.own.stop]
        return LatentAttention(
            self.query(weights, heads.own),
            Linear.load(weights / "kv_a_proj_with_mqa", self.hidden, rank + c.qk_rope_head_dim, c.attention_bias),
            Norm.rms(weights / "kv_a_layernorm", rank, LATENT_EPS),
            GroupedLinear.of(weights, [head.part(0, plain).transposed() for head in own]),
            GroupedLinear.of(weights, [head.part(plain, size) for head in own]),
            heads.out(weights / "o_proj", self.hidden, c.attention_bias),
            self.scoring(),
            self.rope,
        )

    def query(self, weights: Weights, own: range) -> nn.Module:
        c, rank = self.config, self.config.q_lora_rank
        dim = c.qk_nope_head_dim + c.qk_rope_head_dim
        by_head = partial(Linear.load, outputs=self.heads * dim, arrange=lambda rows: rows.pick(own, dim))
        if rank is None:
            return by_head(weights / "q_proj", self.hidden)
        return nn.Sequential(
            Linear.load(weights / "q_a_proj", self.hidden, rank, c.attention_bias),
            Norm.rms(weights / "q_a_layernorm", rank, LATENT_EPS),
            by_head(weights / "q_b_proj", rank),
        )

    def scoring(self) -> Scoring:
        rope, gain = self.config.rope_parameters, 1.0
        if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
            gain = yarn_gain(rope["factor"], rope["mscale_all_dim"])
        return Scoring(gain**2 * (self.config.qk_nope_head_dim + self.config.qk_rope_head_dim) ** -0.5)

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        c = self.config
        if index < c.first_k_dense_replace:
            return MLP.gated(weights, self.hidden, self.gating(c.intermediate_size))
        for name, only in {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}.items():
            if getattr(c, name, only) != only:
                raise UnsupportedModelError(f"{name}={getattr(c, name)!r}")
        routing = Routing(
            c.n_routed_experts,
            c.num_experts_per_tok,
            "sigmoid",
            normalise=bool(c.norm_topk_prob),
            scale=c.routed_scaling_factor,
            groups=c.n_group or 1,
            top_groups=c.topk_group or 1,
        )
        width, shared_width = c.moe_intermediate_size, c.moe_intermediate_size * c.n_shared_experts
        return MoE(
            Router(weights / "gate", self.hidden, routing, bias="e_score_correction_bias"),
            load_experts(weights / "experts", routing.experts, self.hidden, self.gating(width)),
            weights.sharding.mlp,
            MLP.gated(weights / "shared_experts", self.hidden, self.gating(shared_width)) if shared_width else None,
        )


FAMILY = DeepSeekV3
