"""Multi-head, grouped-query and multi-query attention."""

from torch import Tensor

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear
from lamina.layers.rope import Rope


class Attention(Layer):
    """`qkv` gives every query head, then every key head, then every value head."""

    def __init__(
        self, qkv: Linear, out: Linear, heads: int, cache_spec: AttentionSpec, scoring: ops.Scoring, rope: Rope | None
    ) -> None:
        super().__init__()
        self.qkv, self.out, self.rope = qkv, out, rope
        self.heads, self.cache_spec, self.scoring = heads, cache_spec, scoring

    def forward(self, x: Tensor, step: ops.Step, cache: AttentionCache, residual: Tensor | None = None) -> Tensor:
        spec = self.cache_spec
        q, k, v = self.qkv(x).view(len(x), -1, spec.key_dim).split([self.heads, spec.heads, spec.heads], dim=1)
        rotation = self.rope(step) if self.rope else None
        return self.out(cache.attend(q, k, v, rotation, self.scoring, step).flatten(1), residual)

    def own_cost(self, work: Work) -> Cost:
        spec = self.cache_spec
        pairs = sum(spec.reach.pairs(run) for run in work.runs)
        return Cost(flops=2 * pairs * self.heads * (spec.key_dim + spec.value_dim))
