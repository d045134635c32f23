"""DeepSeek-V3 and R1: MLA, and experts chosen within the best groups, beside shared ones."""

from functools import cached_property, partial

from torch import nn

from lamina.checkpoint.lazy import LazyTensor
from lamina.errors import UnsupportedModelError
from lamina.layers.attention import Heads
from lamina.layers.experts import load_experts
from lamina.layers.linear import GroupedLinear, Linear
from lamina.layers.mla import MLA
from lamina.layers.mlp import MLP
from lamina.layers.moe import MoE, Router
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.rope_scaling import yarn_mscale
from lamina.layers.weights import Weights
from lamina.models.llama import Llama
from lamina.ops import Routing, Scoring

LATENT_EPS = 1e-6  # The norms inside attention do not follow rms_norm_eps.
SUPPORTED_VALUES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


class DeepSeekV3(Llama):
    @cached_property
    def rope(self) -> Rope:
        config = self.config
        interleaved = getattr(config, "rope_interleave", True)  # DeepSeek's own config class lacks it.
        return Rope.full(config.rope_parameters, config.qk_rope_head_dim, config.max_position_embeddings, interleaved)

    def attention(self, weights: Weights, index: int) -> MLA:
        config = self.config
        rank = config.kv_lora_rank
        heads = Heads(weights.sharding.attention, self.num_heads, 1, config.v_head_dim)
        w_uk, w_uv = self.up_projections(weights)
        local = slice(heads.local.start, heads.local.stop)
        latent_size = rank + config.qk_rope_head_dim
        return MLA(
            q_proj=self.q_proj(weights, heads.local),
            kv_a_proj=Linear.load(weights / "kv_a_proj_with_mqa", self.hidden_size, latent_size, config.attention_bias),
            kv_a_norm=Norm.rms(weights / "kv_a_layernorm", rank, LATENT_EPS),
            w_uk=GroupedLinear(weights, w_uk[local]),
            w_uv=GroupedLinear(weights, w_uv[local]),
            out=heads.out_proj(weights / "o_proj", self.hidden_size, config.attention_bias),
            scoring=self.scoring(),
            rope=self.rope,
        )

    def up_projections(self, weights: Weights) -> tuple[list[LazyTensor], list[LazyTensor]]:
        """Each head's W_UK, transposed, and its W_UV."""
        count = self.num_heads
        rank = self.config.kv_lora_rank
        nope_dim = self.config.qk_nope_head_dim
        v_dim = self.config.v_head_dim
        if weights.has("k_b_proj.weight"):  # A GGUF has them apart.
            w_uk = (weights / "k_b_proj").matrix("weight", count * rank, nope_dim)
            w_uv = (weights / "v_b_proj").matrix("weight", count * v_dim, rank)
            return w_uk.split_rows(count), w_uv.split_rows(count)
        heads = (weights / "kv_b_proj").matrix("weight", count * (nope_dim + v_dim), rank).split_rows(count)
        keys = [head.slice_rows(range(nope_dim)).transposed() for head in heads]
        return keys, [head.slice_rows(range(nope_dim, nope_dim + v_dim)) for head in heads]

    def q_proj(self, weights: Weights, local_heads: range) -> nn.Module:
        config = self.config
        rank = config.q_lora_rank
        head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        to_heads = partial(
            Linear.load,
            out_features=self.num_heads * head_dim,
            arrange=lambda matrix: matrix.slice_rows(local_heads, head_dim),
        )
        if rank is None:
            return to_heads(weights / "q_proj", self.hidden_size)
        return nn.Sequential(
            Linear.load(weights / "q_a_proj", self.hidden_size, rank, config.attention_bias),
            Norm.rms(weights / "q_a_layernorm", rank, LATENT_EPS),
            to_heads(weights / "q_b_proj", rank),
        )

    def scoring(self) -> Scoring:
        rope = self.config.rope_parameters
        mscale = 1.0
        if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
            mscale = yarn_mscale(rope["factor"], rope["mscale_all_dim"])
        return Scoring(mscale**2 * (self.config.qk_nope_head_dim + self.config.qk_rope_head_dim) ** -0.5)

    def is_dense(self, index: int) -> bool:
        return index < self.config.first_k_dense_replace

    def mlp(self, weights: Weights, index: int) -> nn.Module:
        config = self.config
        if self.is_dense(index):
            return MLP.gated(weights, self.hidden_size, self.gating(config.intermediate_size))
        for name, supported in SUPPORTED_VALUES.items():
            if getattr(config, name, supported) != supported:
                raise UnsupportedModelError(f"{name}={getattr(config, name)!r}")
        routing = Routing(
            config.n_routed_experts,
            config.num_experts_per_tok,
            "sigmoid",
            renormalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
            num_groups=config.n_group or 1,
            top_groups=config.topk_group or 1,
        )
        router = Router.load(weights / "gate", self.hidden_size, routing, "e_score_correction_bias")
        width = config.moe_intermediate_size
        experts = load_experts(weights / "experts", routing.num_experts, self.hidden_size, self.gating(width))
        shared = None
        if config.n_shared_experts:
            gating = self.gating(width * config.n_shared_experts)
            shared = MLP.gated(weights / "shared_experts", self.hidden_size, gating)
        return MoE(router, experts, weights.sharding.mlp, shared)


FAMILY = DeepSeekV3
