"""Gemma 4's attention, in which the last layers attend to the keys and values of earlier ones."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lamina import ops
from lamina.cache import AttentionCache, EmptySpec
from lamina.layers.attention import Attention, Heads, attention_cost
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear, SplitLinear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope

UNSCALED = ops.Scoring(1.0)


class NormedValueAttention(Attention):
    """Where `qkv` gives no values, they are the keys as they were before their norm and RoPE."""

    def __init__(
        self,
        qkv: Linear | SplitLinear,
        out: Linear,
        heads: Heads,
        rope: Rope,
        window: ops.AttentionWindow,
        qk_norms: tuple[Norm, Norm],
        lends: bool,  # its cache, to the later layers with the same window
    ) -> None:
        super().__init__(qkv, out, heads, UNSCALED, rope, window, qk_norms)
        self.v_norm = Norm.unweighted_rms(qk_norms[0].eps)
        self.cache_spec = replace(self.cache_spec, is_shared=lends)

    def forward(
        self, x: Tensor, batch: ops.ForwardBatch, cache: AttentionCache, residual: Tensor | None = None
    ) -> Tensor:
        if self.cache_spec.is_shared:
            batch.shared[cache.window] = cache
        return super().forward(x, batch, cache, residual)

    def split_heads(self, projected: Tensor) -> Sequence[Tensor]:
        kv_heads = self.cache_spec.num_kv_heads
        keys = projected[:, self.num_heads : self.num_heads + kv_heads]
        return projected[:, : self.num_heads], keys, self.v_norm(projected[:, -kv_heads:])


class BorrowingAttention(Layer):
    def __init__(
        self,
        q_proj: Linear,
        q_norm: Norm,
        out: Linear,
        heads: Heads,
        rope: Rope,
        window: ops.AttentionWindow,
        has_lender: bool,  # In a slice of layers that lacks it, this one gets such a cache to read.
    ) -> None:
        super().__init__()
        self.q_proj = q_proj
        self.q_norm = q_norm
        self.out = out
        self.rope = rope
        self.num_heads = len(heads.local)
        self.lent_spec = replace(heads.cache_spec(window), is_shared=True)
        self.cache_spec = EmptySpec(reads=self.lent_spec) if has_lender else self.lent_spec

    def forward(
        self, x: Tensor, batch: ops.ForwardBatch, cache: AttentionCache, residual: Tensor | None = None
    ) -> Tensor:
        lent = batch.shared.get(self.lent_spec.window, cache)
        q = ops.rope(self.q_norm(self.q_proj(x).view(len(x), self.num_heads, -1)), self.rope(batch))
        attended = ops.attention(q, lent.kv, lent.window, UNSCALED, batch)
        return self.out(batch.wanted_rows(attended).flatten(1), residual)

    def own_cost(self, work: Work) -> Cost:
        return attention_cost(self.lent_spec, self.num_heads, work)
