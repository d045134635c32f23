"""DeepSeek's sparse attention: MLA over the few tokens that an indexer picks for each query."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec, IndexedSpec
from lamina.layers.attention import attention_cost
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear
from lamina.layers.mla import MLA
from lamina.layers.rope import Rope

INDICES = "sparse attention's indices"  # in `batch.shared`, for the layers that have no indexer


class TokenIndexer(Layer):
    def __init__(self, q_proj: Linear, k_proj: nn.Module, weights_proj: Linear, top_k: int, rope: Rope) -> None:
        super().__init__()
        self.q_proj = q_proj
        self.k_proj = k_proj
        self.weights_proj = weights_proj
        self.top_k = top_k
        self.rope = rope
        self.dim = q_proj.weight.out_features // weights_proj.weight.out_features
        self.cache_spec = AttentionSpec(1, self.dim, self.dim, values_in_keys=True)

    def forward(self, x: Tensor, q_latent: Tensor, batch: ops.ForwardBatch, cache: AttentionCache) -> Tensor:
        """int32 [tokens, top_k]"""
        q = self.q_proj(q_latent).view(len(x), -1, self.dim)
        q = ops.rope_store(q, self.k_proj(x)[:, None], None, self.rope(batch), cache.kv, batch)
        return ops.indexer_topk(q, self.weights_proj(x), cache.kv.keys, 1, self.top_k, batch)

    def own_cost(self, work: Work) -> Cost:
        def scored_pairs(positions: range) -> int:
            """A query that will see every token needs no scores."""
            scored = range(max(positions.start, self.top_k), max(positions.stop, self.top_k))
            return ops.AttentionWindow().count_pairs(scored)

        return Cost(flops=2 * work.total(scored_pairs) * self.q_proj.weight.out_features)


class SparseMLA(MLA):
    """Its `q_proj` is three modules: a projection to a latent, a norm, and a projection to the heads."""

    def __init__(self, dense: MLA, indexer: TokenIndexer | None, top_k: int) -> None:
        super().__init__(
            dense.q_proj, dense.kv_a_proj, dense.kv_a_norm, dense.w_uk, dense.w_uv, dense.out, dense.scoring, dense.rope
        )
        self.indexer = indexer
        self.top_k = top_k
        self.cache_spec = IndexedSpec(self.latent_spec, indexer.cache_spec if indexer else None, top_k)

    def forward(self, x: Tensor, batch: ops.ForwardBatch, cache: Any, residual: Tensor | None = None) -> Tensor:
        to_latent, norm, to_heads = self.q_proj.children()
        q_latent = norm(to_latent(x))
        if self.indexer:
            batch.shared[INDICES] = self.indexer(x, q_latent, batch, cache.index_keys)
        q, k = self.queries_and_keys(to_heads(q_latent), x)
        rotation = self.rope(batch, offset=self.kv_lora_rank)
        if cache.latents.observers:
            keys = ops.rope(k, rotation)
            cache.latents.observe(keys, keys)
        q = ops.rope_store(q, k, None, rotation, cache.latents.kv, batch)
        latents = ops.sparse_attention(q, cache.latents.kv, batch.shared[INDICES], self.scoring.scale, batch)
        return self.out(self.w_uv(batch.wanted_rows(latents)).flatten(1), residual)

    def own_cost(self, work: Work) -> Cost:
        as_many_pairs = replace(self.latent_spec, window=ops.AttentionWindow(sliding=self.top_k))
        return attention_cost(as_many_pairs, self.num_heads, work)
