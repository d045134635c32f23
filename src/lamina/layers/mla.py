"""Multi-head latent attention (MLA). The cache holds one small latent and one RoPE key for each token.

The up projections are absorbed, so the cache is never expanded: each head's W_UK is applied to its query, and its
W_UV to its result.
"""

from torch import Tensor, nn

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec, LayerSpec
from lamina.layers.attention import attend, attention_cost
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import GroupedLinear, Linear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope


class MLA(Layer):
    def __init__(
        self,
        q_proj: nn.Module,
        kv_a_proj: Linear,
        kv_a_norm: Norm,
        w_uk: GroupedLinear,
        w_uv: GroupedLinear,
        out: Linear,
        scoring: ops.Scoring,
        rope: Rope,
    ) -> None:
        super().__init__()
        self.q_proj = q_proj
        self.kv_a_proj = kv_a_proj
        self.kv_a_norm = kv_a_norm
        self.w_uk = w_uk
        self.w_uv = w_uv
        self.out = out
        self.scoring = scoring
        self.rope = rope
        self.num_heads = w_uk.num_groups
        self.kv_lora_rank = w_uk.weight.out_features
        self.nope_dim = w_uk.weight.in_features  # a query's channels without RoPE
        self.latent_spec = AttentionSpec(1, kv_a_proj.weight.out_features, self.kv_lora_rank, values_in_keys=True)
        self.cache_spec: LayerSpec = self.latent_spec

    def forward(
        self, x: Tensor, batch: ops.ForwardBatch, cache: AttentionCache, residual: Tensor | None = None
    ) -> Tensor:
        q, k = self.queries_and_keys(self.q_proj(x), x)
        latents = attend(cache, q, k, None, self.rope(batch, offset=self.kv_lora_rank), self.scoring, batch)
        return self.out(self.w_uv(batch.wanted_rows(latents)).flatten(1), residual)

    def queries_and_keys(self, projected_queries: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [tokens, heads, latent and then RoPE channels]."""
        rank = self.kv_lora_rank
        q = projected_queries.view(len(x), self.num_heads, -1)
        k = self.kv_a_proj(x)[:, None]
        q = ops.concat(self.w_uk(q[:, :, : self.nope_dim]), q[:, :, self.nope_dim :])
        return q, ops.concat(self.kv_a_norm(k[:, :, :rank]), k[:, :, rank:])

    def own_cost(self, work: Work) -> Cost:
        return attention_cost(self.latent_spec, self.num_heads, work)
