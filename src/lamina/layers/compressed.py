"""DeepSeek-V4's attention: one shared key and value over a window, beside pooled entries for all that came before."""

from torch import Tensor, nn

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec, CompressedCache, CompressedSpec
from lamina.layers.attention import attention_cost
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import GroupedLinear, Linear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope


class Compressor(Layer):
    def __init__(self, values_and_gates: Linear, pooling: ops.Pooling) -> None:
        super().__init__()
        self.values_and_gates, self.pooling = values_and_gates, pooling

    def forward(self, x: Tensor, step: ops.ForwardBatch, pool: ops.Pool) -> None:
        ops.compress(self.values_and_gates(x), self.pooling, pool, step)


class Indexer(Layer):
    """Picks the entries that each token attends to, by small keys of its own."""

    def __init__(self, compressor: Compressor, query: Linear, head_weights: Linear, top_k: int, rope: Rope) -> None:
        super().__init__()
        self.compressor, self.query, self.head_weights, self.top_k, self.rope = (
            compressor,
            query,
            head_weights,
            top_k,
            rope,
        )

    def forward(self, x: Tensor, low_rank: Tensor, step: ops.ForwardBatch, pool: ops.Pool) -> Tensor:
        self.compressor(x, step, pool)
        q = self.query(low_rank).view(len(x), self.head_weights.weight.outputs, -1)
        q = ops.rope(q, self.rope(step, offset=q.shape[2] - self.rope.dim))
        return ops.pick_entries(q, self.head_weights(x), pool, self.top_k, step)


class CompressedAttention(Layer):
    def __init__(
        self,
        cache_spec: AttentionSpec | CompressedSpec,
        low_rank: nn.Module,
        query: Linear,
        query_norm: Norm,
        entry: nn.Module,
        out_groups: GroupedLinear,
        out: Linear,
        scoring: ops.Scoring,
        rope: Rope,
        compressor: Compressor | None,
        indexer: Indexer | None,
    ) -> None:
        super().__init__()
        self.cache_spec, self.scoring, self.rope = cache_spec, scoring, rope
        self.low_rank, self.query, self.query_norm, self.entry = low_rank, query, query_norm, entry
        self.compressor, self.indexer, self.out_groups, self.out = compressor, indexer, out_groups, out
        self._window = cache_spec.window if isinstance(cache_spec, CompressedSpec) else cache_spec

    def forward(self, x: Tensor, step: ops.ForwardBatch, cache: AttentionCache | CompressedCache) -> Tensor:
        dim, low_rank, pooled = self._window.key_dim, self.low_rank(x), None
        if isinstance(cache, CompressedCache):
            assert self.compressor
            self.compressor(x, step, cache.pools[0])
            picks = self.indexer(x, low_rank, step, cache.pools[1]) if self.indexer else None
            pooled, cache = ops.Pooled(cache.pools[0], picks), cache.window
        q, offset = self.query_norm(self.query(low_rank).view(len(x), -1, dim)), dim - self.rope.dim
        y = cache.attend(q, self.entry(x)[:, None], None, self.rope(step, offset), self.scoring, step, pooled)
        y = ops.rope(y, self.rope(step, offset, backwards=True))  # The values are keys, and so were rotated.
        return self.out(self.out_groups(y.view(len(x), self.out_groups.groups, -1)).flatten(1))

    def own_cost(self, work: Work) -> Cost:
        width, spec = self.query.weight.outputs, self.cache_spec
        index_width = self.indexer.query.weight.outputs if self.indexer else 0

        def pooled_flops(run: range) -> int:
            seen, scored = spec.pooled_pairs(run) if isinstance(spec, CompressedSpec) else (0, 0)
            return 4 * seen * width + 2 * scored * index_width

        cost = Cost(flops=work.total(pooled_flops))
        return cost + attention_cost(self._window, width // self._window.key_dim, work)
