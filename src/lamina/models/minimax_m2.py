"""MiniMax-M2: Mixtral with one norm over all the query heads, another over the keys, and a sigmoid router."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from lamina import ops
from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.layers.attention import Attention, Heads
from lamina.layers.experts import load_experts
from lamina.layers.linear import Linear, SplitLinear, reduce_over
from lamina.layers.moe import MoE, Router, load_choice_bias
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.weights import Weights
from lamina.models.mixtral import Mixtral


class WholeNormAttention(Attention):
    """Its norms need every head. So each rank projects all the keys, which are few, and gathers the queries."""

    def __init__(
        self, qkv: Linear | SplitLinear, out: Linear, heads: Heads, rope: Rope, q_norm: Norm, k_norm: Norm
    ) -> None:
        super().__init__(qkv, out, heads, ops.Scoring(heads.head_dim**-0.5), rope)
        self.heads = heads
        self.q_norm = q_norm
        self.k_norm = k_norm

    def split_heads(self, projected: Tensor) -> Sequence[Tensor]:
        heads = self.heads
        shard = heads.shard
        q, k, v = projected.split([self.num_heads, heads.num_kv_heads, self.cache_spec.num_kv_heads], 1)
        q = q.flatten(1)
        if shard.world_size > 1:
            zeros = ops.scale(q, 0.0)
            q = reduce_over(
                shard, ops.concat(*(q if rank == shard.rank else zeros for rank in range(shard.world_size)))
            )
        q = self.q_norm(q).view(len(q), -1, heads.head_dim)
        k = self.k_norm(k.flatten(1)).view(k.shape)
        return q[:, heads.local.start : heads.local.stop], k[:, heads.local_kv.start : heads.local_kv.stop], v


class MiniMaxM2(Mixtral):
    @cached_property
    def rope(self) -> Rope:
        parameters = self.config.rope_parameters
        if rotary_dim := getattr(self.config, "rotary_dim", None):  # as published; transformers 5.17 does not read it
            parameters = {"partial_rotary_factor": rotary_dim / self.head_dim} | parameters
        return Rope(parameters, self.head_dim, self.config.max_position_embeddings)

    def attention(self, weights: Weights, index: int) -> Attention:
        dim = self.head_dim
        heads = Heads(weights.sharding.attention, self.num_heads, self.config.num_key_value_heads, dim)
        q_size = heads.num_heads * dim
        kv_size = heads.num_kv_heads * dim

        def arrange(q: LazyTensor, k: LazyTensor, v: LazyTensor) -> LazyTensor:
            return concat_rows(q.slice_rows(heads.local, dim), k, v.slice_rows(heads.local_kv, dim))

        parts = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        qkv = Linear.fused(weights, self.hidden_size, parts, arrange=arrange)
        out = heads.out_proj(weights / "o_proj", self.hidden_size, bias=False)
        norms = self.norm(weights / "q_norm", q_size), self.norm(weights / "k_norm", kv_size)
        return WholeNormAttention(qkv, out, heads, self.rope, *norms)

    def mlp_weights(self, layer: Weights) -> Weights:
        return layer.first_present("mlp", "block_sparse_moe")

    def mlp(self, weights: Weights, index: int) -> MoE:
        routing = ops.Routing(self.config.num_local_experts, self.config.num_experts_per_tok, "sigmoid")
        router = Router.load(weights / "gate", self.hidden_size, routing)
        router.bias = load_choice_bias(weights, "e_score_correction_bias", routing)
        gating = self.gating(self.config.intermediate_size)
        experts = load_experts(weights / "experts", routing.num_experts, self.hidden_size, gating)
        return MoE(router, experts, weights.sharding.mlp)


FAMILY = MiniMaxM2
