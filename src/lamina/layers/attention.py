"""Multi-head, grouped-query and multi-query attention."""

from dataclasses import dataclass, replace

from torch import Tensor

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec
from lamina.checkpoint.lazy import LazyTensor, stacked
from lamina.checkpoint.weights import Weights
from lamina.errors import CheckpointError
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.ops.collective import Ranks

LARGE_BIAS = 8.0


class Attention(Layer):
    """`qkv` gives every query head, then every key head, then every value head.

    `head_norms` are for each query head and each key head, before RoPE.
    """

    def __init__(
        self,
        qkv: Linear,
        out: Linear,
        heads: "Heads",
        scoring: ops.Scoring,
        rope: Rope | None,
        reach: ops.AttentionWindow | None = None,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        super().__init__()
        self.qkv, self.out, self.rope = qkv, out, rope
        self.heads, self.cache_spec, self.scoring = len(heads.own), heads.cache_spec(reach), scoring
        self.q_norm = head_norms[0] if head_norms else None
        self.k_norm = head_norms[1] if head_norms else None
        self.query_growth: tuple[float, float] | None = None  # the rate and the period of `ops.grow_by_position`
        self._apart = self._large_key_bias()

    def forward(
        self, x: Tensor, step: ops.ForwardBatch, cache: AttentionCache, residual: Tensor | None = None
    ) -> Tensor:
        spec, (bias, scoring) = self.cache_spec, (self.qkv.bias, self.scoring)
        if self._apart and cache.kv.keys.scales is not None:
            bias, scoring = self._apart
        q, k, v = self.qkv(x, bias=bias).view(len(x), -1, spec.key_dim).split([self.heads, spec.heads, spec.heads], 1)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.query_growth:
            q = ops.grow_by_position(q, step.positions, *self.query_growth)
        rotation = self.rope(step) if self.rope else None
        return self.out(cache.attend(q, k, v, rotation, scoring, step).flatten(1), residual)

    def own_cost(self, work: Work) -> Cost:
        return attention_cost(self.cache_spec, self.heads, work)

    def _large_key_bias(self) -> tuple[Tensor, ops.Scoring] | None:
        """Qwen2's would take up all of an 8-bit key's range. So the cache stores keys without it, and adds it back.

        Returns the other biases, and the scoring that makes up for it.
        """
        spec, bias, rope = self.cache_spec, self.qkv.bias, self.rope
        if bias is None or self.k_norm or not rope or rope.interleaved or rope.frequencies.valid_length:
            return None
        keys = slice(self.heads * spec.key_dim, (self.heads + spec.heads) * spec.key_dim)
        if rope.dim != spec.key_dim or bias[keys].abs().max() < LARGE_BIAS:
            return None
        others, values = bias.clone(), bias[keys].view(spec.heads, -1) * rope.frequencies.scale
        others[keys] = 0
        return others, replace(self.scoring, key_bias=ops.KeyBias(values, rope.frequencies.fixed))


def attention_cost(spec: AttentionSpec, heads: int, work: Work) -> Cost:
    return Cost(flops=2 * work.total(spec.reach.pairs) * heads * (spec.key_dim + spec.value_dim))


@dataclass(frozen=True)
class Heads:
    """A layer's heads, and the ones that this rank holds."""

    ranks: Ranks
    count: int
    kv_count: int
    dim: int

    def __post_init__(self) -> None:
        if self.kv_count < 1 or self.count % self.kv_count:
            raise CheckpointError(f"the config's {self.kv_count} KV heads do not divide its {self.count} heads")

    @property
    def own(self) -> range:
        return self.ranks.share_heads(self.count, self.kv_count)[0]

    @property
    def own_kv(self) -> range:
        return self.ranks.share_heads(self.count, self.kv_count)[1]

    def cache_spec(self, reach: ops.AttentionWindow | None = None) -> AttentionSpec:
        return AttentionSpec(len(self.own_kv), self.dim, self.dim, reach or ops.AttentionWindow())

    def pick(self, q: LazyTensor, k: LazyTensor, v: LazyTensor) -> LazyTensor:
        return stacked(q.pick(self.own, self.dim), k.pick(self.own_kv, self.dim), v.pick(self.own_kv, self.dim))

    def qkv(self, weights: Weights, hidden: int, bias: bool) -> Linear:
        parts = {"q_proj": self.count * self.dim} | dict.fromkeys(["k_proj", "v_proj"], self.kv_count * self.dim)
        return Linear.fused(weights, hidden, parts, bias, self.pick)

    def out(self, weights: Weights, hidden: int, bias: bool, transposed: bool = False) -> Linear:
        own = range(self.own.start * self.dim, self.own.stop * self.dim)
        return Linear.summed(weights, self.ranks, own, self.count * self.dim, hidden, bias, transposed)


def head_width(hidden: int, heads: int) -> int:
    if hidden % heads:
        raise CheckpointError(f"the config's {heads} heads do not divide its width of {hidden}")
    return hidden // heads
