"""Multi-head, grouped-query and multi-query attention."""

from torch import Tensor

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope


class Attention(Layer):
    """`qkv` gives every query head, then every key head, then every value head.

    `head_norms` are for each query head and each key head, before RoPE.
    """

    def __init__(
        self,
        qkv: Linear,
        out: Linear,
        heads: int,
        cache_spec: AttentionSpec,
        scoring: ops.Scoring,
        rope: Rope | None,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        super().__init__()
        self.qkv, self.out, self.rope = qkv, out, rope
        self.heads, self.cache_spec, self.scoring = heads, cache_spec, scoring
        self.q_norm = head_norms[0] if head_norms else None
        self.k_norm = head_norms[1] if head_norms else None

    def forward(self, x: Tensor, step: ops.Step, cache: AttentionCache, residual: Tensor | None = None) -> Tensor:
        spec = self.cache_spec
        q, k, v = self.qkv(x).view(len(x), -1, spec.key_dim).split([self.heads, spec.heads, spec.heads], dim=1)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        rotation = self.rope(step) if self.rope else None
        return self.out(cache.attend(q, k, v, rotation, self.scoring, step).flatten(1), residual)

    def own_cost(self, work: Work) -> Cost:
        spec = self.cache_spec
        pairs = sum(spec.reach.pairs(run) for run in work.runs)
        return Cost(flops=2 * pairs * self.heads * (spec.key_dim + spec.value_dim))
