"""DeepSeek-V4's attention: one vector as both key and value, over a sliding window and the compressed past."""

from torch import Tensor, nn

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec, CompressedCache, CompressedSpec
from lamina.layers.attention import attend, attention_cost
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import GroupedLinear, Linear, SplitLinear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope


class Compressor(Layer):
    def __init__(self, kv_gate_proj: Linear | SplitLinear, weights: ops.CompressorWeights) -> None:
        super().__init__()
        self.kv_gate_proj = kv_gate_proj
        self.weights = weights

    def forward(self, x: Tensor, batch: ops.ForwardBatch, kv: ops.CompressedKV) -> None:
        ops.compress(self.kv_gate_proj(x), self.weights, kv, batch)


class Indexer(Layer):
    """Picks the compressed entries that each token attends to, by small keys of its own."""

    def __init__(self, compressor: Compressor, q_b_proj: Linear, weights_proj: Linear, top_k: int, rope: Rope) -> None:
        super().__init__()
        self.compressor = compressor
        self.q_b_proj = q_b_proj
        self.weights_proj = weights_proj
        self.top_k = top_k
        self.rope = rope

    def forward(self, x: Tensor, q_latent: Tensor, batch: ops.ForwardBatch, keys: ops.CompressedKV) -> Tensor:
        self.compressor(x, batch, keys)
        q = self.q_b_proj(q_latent).view(len(x), self.weights_proj.weight.out_features, -1)
        q = ops.rope(q, self.rope(batch, offset=q.shape[2] - self.rope.rotary_dim))
        return ops.indexer_topk(q, self.weights_proj(x), keys.entries, keys.ratio, self.top_k, batch)


class CompressedAttention(Layer):
    def __init__(
        self,
        cache_spec: AttentionSpec | CompressedSpec,
        q_a_proj: nn.Module,  # with its norm
        q_b_proj: Linear,
        q_norm: Norm,
        kv_proj: nn.Module,  # with its norm
        o_a_proj: GroupedLinear,
        out: Linear,
        scoring: ops.Scoring,
        rope: Rope,
        compressor: Compressor | None,
        indexer: Indexer | None,
    ) -> None:
        super().__init__()
        self.cache_spec = cache_spec
        self.scoring = scoring
        self.rope = rope
        self.q_a_proj = q_a_proj
        self.q_b_proj = q_b_proj
        self.q_norm = q_norm
        self.kv_proj = kv_proj
        self.compressor = compressor
        self.indexer = indexer
        self.o_a_proj = o_a_proj
        self.out = out
        self._sliding_spec = cache_spec.sliding if isinstance(cache_spec, CompressedSpec) else cache_spec

    def forward(self, x: Tensor, batch: ops.ForwardBatch, cache: AttentionCache | CompressedCache) -> Tensor:
        head_dim = self._sliding_spec.key_dim
        q_latent = self.q_a_proj(x)
        compressed = None
        if isinstance(cache, CompressedCache):
            assert self.compressor
            self.compressor(x, batch, cache.compressed)
            indices = self.indexer(x, q_latent, batch, cache.indexer_keys) if self.indexer else None
            compressed = ops.CompressedView(cache.compressed, indices)
            cache = cache.sliding
        q = self.q_norm(self.q_b_proj(q_latent).view(len(x), -1, head_dim))
        kv = self.kv_proj(x)[:, None]
        offset = head_dim - self.rope.rotary_dim
        y = attend(cache, q, kv, None, self.rope(batch, offset), self.scoring, batch, compressed)
        y = ops.rope(y, self.rope(batch, offset, inverse=True))  # The values are the keys, and so were rotated.
        return self.out(self.o_a_proj(y.view(len(x), self.o_a_proj.num_groups, -1)).flatten(1))

    def own_cost(self, work: Work) -> Cost:
        spec = self.cache_spec
        q_size = self.q_b_proj.weight.out_features
        cost = attention_cost(self._sliding_spec, q_size // self._sliding_spec.key_dim, work)
        if not isinstance(spec, CompressedSpec):
            return cost
        indexer_q_size = self.indexer.q_b_proj.weight.out_features if self.indexer else 0

        def compressed_flops(positions: range) -> int:
            attended, indexed = spec.count_pairs(positions)
            return 4 * attended * q_size + 2 * indexed * indexer_q_size

        return cost + Cost(flops=work.total(compressed_flops))
