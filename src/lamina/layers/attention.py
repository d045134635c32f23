"""Multi-head (MHA), grouped-query (GQA) and multi-query (MQA) attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina import ops
from lamina.cache import AttentionCache, AttentionSpec
from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.distributed.sharding import Shard
from lamina.errors import CheckpointError
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear, SplitLinear
from lamina.layers.norm import Norm
from lamina.layers.rope import Rope
from lamina.layers.weights import Weights

LARGE_KEY_BIAS = 8.0
LARGE_KEY_WEIGHT = 4.0  # of a key norm's channel, over the median


@dataclass(frozen=True)
class Heads:
    """A layer's attention heads, and the ones that this rank holds."""

    shard: Shard
    num_heads: int
    num_kv_heads: int
    head_dim: int

    def __post_init__(self) -> None:
        if self.num_kv_heads < 1 or self.num_heads % self.num_kv_heads:
            raise CheckpointError(f"the config's {self.num_kv_heads} KV heads do not divide its {self.num_heads} heads")

    @property
    def local(self) -> range:
        return self.shard.split_heads(self.num_heads, self.num_kv_heads)[0]

    @property
    def local_kv(self) -> range:
        return self.shard.split_heads(self.num_heads, self.num_kv_heads)[1]

    def cache_spec(self, window: ops.AttentionWindow | None = None) -> AttentionSpec:
        return AttentionSpec(len(self.local_kv), self.head_dim, self.head_dim, window or ops.AttentionWindow())

    def local_qkv(self, q: LazyTensor, k: LazyTensor, v: LazyTensor) -> LazyTensor:
        return concat_rows(
            q.slice_rows(self.local, self.head_dim),
            k.slice_rows(self.local_kv, self.head_dim),
            v.slice_rows(self.local_kv, self.head_dim),
        )

    def qkv_proj(self, weights: Weights, hidden_size: int, bias: bool) -> Linear | SplitLinear:
        kv_size = self.num_kv_heads * self.head_dim
        parts = {"q_proj": self.num_heads * self.head_dim, "k_proj": kv_size, "v_proj": kv_size}
        return Linear.fused(weights, hidden_size, parts, bias, self.local_qkv)

    def out_proj(self, weights: Weights, hidden_size: int, bias: bool, transposed: bool = False) -> Linear:
        local_features = range(self.local.start * self.head_dim, self.local.stop * self.head_dim)
        in_features = self.num_heads * self.head_dim
        return Linear.row_parallel(weights, self.shard, local_features, in_features, hidden_size, bias, transposed)


class Attention(Layer):
    def __init__(
        self,
        qkv: Linear | SplitLinear,  # gives every query head, then every key head, then every value head
        out: Linear,
        heads: Heads,
        scoring: ops.Scoring,
        rope: Rope | None,
        window: ops.AttentionWindow | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,  # RMSNorms of each query head and each key head, before RoPE
    ) -> None:
        super().__init__()
        self.qkv = qkv
        self.out = out
        self.rope = rope
        self.num_heads = len(heads.local)
        self.cache_spec = heads.cache_spec(window)
        self.scoring = scoring
        self.norms = ops.HeadNorms(qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else None
        self.temperature_tuning: tuple[float, float] | None = None  # the scale and period of `ops.scale_by_position`
        self._for_quantized_cache = self._split_off_key_bias()
        self._equalized_norms = self._equalize_key_channels()

    def forward(
        self, x: Tensor, batch: ops.ForwardBatch, cache: AttentionCache, residual: Tensor | None = None
    ) -> Tensor:
        bias = self.qkv.bias
        scoring = self.scoring
        if self._for_quantized_cache and cache.kv.keys.scales is not None:
            bias, scoring = self._for_quantized_cache
        projected = self.qkv(x, bias=bias).view(len(x), -1, self.cache_spec.key_dim)
        q, k, v = self.split_heads(projected)
        norms = self._head_norms(cache.kv.keys)
        if self.temperature_tuning:
            if norms:
                q, k = norms.apply(q, k)
                norms = None
            q = ops.scale_by_position(q, batch.positions, *self.temperature_tuning)
        rotation = self.rope(batch) if self.rope else None
        attended = attend(cache, q, k, v, rotation, scoring, batch, norms=norms)
        return self.out(batch.wanted_rows(self.finish_heads(attended, projected)).flatten(1), residual)

    def split_heads(self, projected: Tensor) -> Sequence[Tensor]:
        """Queries, keys and values, from `qkv`'s output as [tokens, heads, dim]."""
        return projected.split([self.num_heads, self.cache_spec.num_kv_heads, self.cache_spec.num_kv_heads], 1)

    def finish_heads(self, attended: Tensor, projected: Tensor) -> Tensor:
        return attended

    def own_cost(self, work: Work) -> Cost:
        norm_weights = (self.norms.q_weight, self.norms.k_weight) if self.norms else ()
        norm_bytes = sum(weight.nbytes for weight in norm_weights if weight is not None)
        return attention_cost(self.cache_spec, self.num_heads, work) + Cost(norm_bytes)

    def _head_norms(self, keys: ops.KVTensor) -> ops.HeadNorms | None:
        # A static scale was measured on the keys as the checkpoint has them, and other layers' queries expect those.
        may_change_keys = not (keys.static_scale or self.cache_spec.is_shared)
        if self._equalized_norms and keys.scales is not None and may_change_keys:
            return self._equalized_norms
        return self.norms

    def _equalize_key_channels(self) -> ops.HeadNorms | None:
        """A few large channels would take up all of an 8-bit key's range, so their size is moved to the query.

        Returns None where there is no need or no way.
        """
        norms = self.norms
        if norms is None or norms.q_weight is None or norms.k_weight is None:
            return None
        sizes = norms.k_weight.abs()
        if self.rope:  # It mixes the two channels of a pair, so they must have the same factor.
            pairs = sizes[: self.rope.rotary_dim].view((-1, 2) if self.rope.interleaved else (2, -1))
            pairs[:] = pairs.amax(1 if self.rope.interleaved else 0, keepdim=True)
        ratios = (sizes / sizes.median()).nan_to_num(nan=1, posinf=1)
        if ratios.max() <= LARGE_KEY_WEIGHT:
            return None
        factors = torch.where(ratios > LARGE_KEY_WEIGHT, ratios.log2().round().exp2(), 1)
        return replace(norms, q_weight=norms.q_weight * factors, k_weight=norms.k_weight / factors)

    def _split_off_key_bias(self) -> tuple[Tensor, ops.Scoring] | None:
        """Qwen2's key bias would take up all of an 8-bit key's range, so such a cache stores keys without it.

        Returns the other biases, and the scoring that adds it back; or None where there is no need or no way.
        """
        spec = self.cache_spec
        bias = self.qkv.bias
        rope = self.rope
        if bias is None or self.norms or not rope or rope.interleaved or rope.frequencies.max_fixed_length:
            return None
        keys = slice(self.num_heads * spec.key_dim, (self.num_heads + spec.num_kv_heads) * spec.key_dim)
        if rope.rotary_dim != spec.key_dim or bias[keys].abs().max() < LARGE_KEY_BIAS:
            return None
        key_bias = bias[keys].view(spec.num_kv_heads, -1) * rope.frequencies.attention_factor
        other_biases = bias.clone()
        other_biases[keys] = 0
        return other_biases, replace(self.scoring, key_bias=ops.KeyBias(key_bias, rope.frequencies.inv_freq))


class GatedAttention(Attention):
    """`qkv` first gives a gate for each channel of each query head's result."""

    def split_heads(self, projected: Tensor) -> Sequence[Tensor]:
        return super().split_heads(projected[:, self.num_heads :])

    def finish_heads(self, attended: Tensor, projected: Tensor) -> Tensor:
        return ops.gate(attended, projected[:, : self.num_heads], "sigmoid")


def attend(
    cache: AttentionCache,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,  # None where the values are a part of the keys
    rotation: ops.Rotation | None,
    scoring: ops.Scoring,
    batch: ops.ForwardBatch,
    compressed: ops.CompressedView | None = None,
    norms: ops.HeadNorms | None = None,
) -> Tensor:
    """Caches a batch's keys and values, and attends to all that its queries see. Each is [tokens, heads, dim]."""
    if norms and (cache.observers or not batch.options.fused_rope):
        q, k = norms.apply(q, k)
        norms = None
    if rotation and not batch.options.fused_rope:
        q = ops.rope(q, rotation)
        k = ops.rope(k, rotation)
        rotation = None
    if cache.observers:
        keys = ops.rope(k, rotation)
        cache.observe(keys, keys if v is None else v)

    def store(kv: ops.KV) -> Tensor:
        if norms:
            return ops.norm_rope_store(q, k, v, rotation, kv, batch, norms)
        return ops.rope_store(q, k, v, rotation, kv, batch)

    staged = ops.staging(cache.kv, len(k)) if cache.would_evict_visible_keys(batch) else None
    rotated = store(staged or cache.kv)
    out = ops.attention(rotated, cache.kv, cache.window, scoring, batch, staged, compressed)
    if staged:
        store(cache.kv)
    return out


def attention_cost(spec: AttentionSpec, num_heads: int, work: Work) -> Cost:
    return Cost(flops=2 * work.total(spec.window.count_pairs) * num_heads * (spec.key_dim + spec.value_dim))


def head_dim_of(hidden_size: int, num_heads: int) -> int:
    if hidden_size % num_heads:
        raise CheckpointError(f"the config's {num_heads} heads do not divide its width of {hidden_size}")
    return hidden_size // num_heads
