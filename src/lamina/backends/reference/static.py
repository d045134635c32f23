"""Kernels for a compiler or a CUDA graph: every shape is fixed, and no value is read by the host.

Most references are like that already; these replace the others. They take each token by itself, so the many
tokens of the dummy sequence, which all have position 0, do not disturb each other.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lamina import ops
from lamina.backends.base import Backend
from lamina.backends.dispatch import KernelTable
from lamina.backends.reference.weight import RowMajorWeight
from lamina.ops.attention import unfused_attention
from lamina.ops.compression import best_entries, pool_entries
from lamina.ops.kv_formats import dequantize_kv, quantize_kv
from lamina.ops.recurrent import ScanInputs

STATIC_KERNELS = KernelTable()


@STATIC_KERNELS.register(ops.rope_store)
def rope_store(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    rotation: ops.Rotation | None,
    kv: ops.KV,
    batch: ops.ForwardBatch,
) -> Tensor:
    _scatter(kv.keys, batch.slots, batch.positions, ops.rope(k, rotation))
    if v is not None:
        _scatter(kv.values, batch.slots, batch.positions, v)
    return ops.rope(q, rotation)


@STATIC_KERNELS.register(ops.attention)
def attention(
    backend: Backend,
    q: Tensor,
    kv: ops.KV,
    window: ops.AttentionWindow,
    scoring: ops.Scoring,
    batch: ops.ForwardBatch,
    staged: None = None,
    compressed: ops.CompressedView | None = None,
    *,
    sdpa_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Gathers a fixed number of keys for each token, from its own position backwards, and masks the surplus."""
    own = batch.positions[:, None]
    num_keys = min(batch.max_seq_len, window.max_keys or batch.max_seq_len)
    wanted = own - torch.arange(num_keys, device=q.device)
    visible = wanted >= window.first_visible(own)  # [tokens, keys]
    positions = torch.where(visible, wanted, own)  # An unwritten entry may hold NaN, so even a masked read avoids it.
    keys = _gather(kv.keys, batch.slots, positions, sdpa_dtype)
    values = keys[..., : kv.values.dim] if kv.values_in_keys else _gather(kv.values, batch.slots, positions, sdpa_dtype)
    if scoring.key_bias:
        keys = keys + scoring.key_bias.at(positions.flatten()).unflatten(1, positions.shape).transpose(0, 1)
    if compressed:
        indices = _all_entries(compressed.kv.ratio, batch) if compressed.indices is None else compressed.indices
        finished = (indices >= 0) & (indices < (own + 1) // compressed.kv.ratio)
        entries = _gather(compressed.kv.entries, batch.slots, indices.clamp(min=0))
        keys = torch.cat([keys, torch.where(finished[:, None, :, None], entries, 0)], dim=2)
        values = keys
        visible = torch.cat([visible, finished], dim=1)
    mask = visible[:, None, None]
    if not (batch.options.fused and scoring.fits_sdpa):
        key_positions = positions[:, None, None]
        return unfused_attention(q[:, :, None], keys.float(), values.float(), mask, key_positions, scoring)[:, :, 0]
    q = q.unflatten(1, (keys.shape[1], -1))  # SDPA takes a KV head's query heads for a sequence of queries.
    q, keys, values = (part.to(sdpa_dtype) for part in (q, keys, values))
    out = scaled_dot_product_attention(q, keys, values, mask, scale=scoring.scale)
    return out.flatten(1, 2).to(backend.activation_dtype).contiguous()


@STATIC_KERNELS.register(ops.compress)
def compress(
    backend: Backend, x: Tensor, weights: ops.CompressorWeights, kv: ops.CompressedKV, batch: ops.ForwardBatch
) -> tuple[()]:
    """Every token pools an entry. Those that finish none write theirs to the spare last place."""
    capacity = kv.pending.shape[1]
    slots = batch.slots.long()
    kv.pending[slots, batch.positions.long() % capacity] = x
    positions = batch.positions[:, None] + torch.arange(1 - kv.spans_per_entry * kv.ratio, 1, device=x.device)
    tokens = torch.where(positions[:, :, None] >= 0, kv.pending[slots[:, None], positions % capacity], 0)
    indices = batch.positions // kv.ratio
    finishes = (batch.positions + 1) % kv.ratio == 0
    offsets = torch.where(finishes, indices, kv.entries.capacity - 1)
    _scatter(kv.entries, slots, offsets, pool_entries(tokens, indices, weights, kv))
    return ()


@STATIC_KERNELS.register(ops.indexer_topk)
def indexer_topk(
    backend: Backend,
    q: Tensor,
    head_weights: Tensor,
    keys: ops.KVTensor,
    ratio: int,
    top_k: int,
    batch: ops.ForwardBatch,
) -> Tensor:
    entries = _gather(keys, batch.slots, _all_entries(ratio, batch).clamp(max=keys.capacity - 1))[:, 0]
    return best_entries(q, head_weights, entries, batch.positions, ratio, top_k)


@STATIC_KERNELS.register(ops.sparse_attention)
def sparse_attention(
    backend: Backend, q: Tensor, kv: ops.KV, indices: Tensor, scale: float, batch: ops.ForwardBatch
) -> Tensor:
    keys = _gather(kv.keys, batch.slots, indices.clamp(min=0))  # Position 0 stands in for none: it has been written.
    mask = (indices >= 0)[:, None, None]
    values = keys[..., : kv.values.dim]
    return unfused_attention(q[:, :, None], keys, values, mask, indices, ops.Scoring(scale))[:, :, 0]


@STATIC_KERNELS.register(ops.causal_conv)
def causal_conv(
    backend: Backend, x: Tensor, weights: ops.ConvWeights, history: Tensor, batch: ops.ForwardBatch
) -> Tensor:
    capacity = history.shape[1]
    slots = batch.slots.long()
    history[slots, batch.positions.long() % capacity] = x
    positions = batch.positions[:, None] + torch.arange(1 - len(weights.taps), 1, device=x.device)
    return weights.apply(torch.where(positions[:, :, None] >= 0, history[slots[:, None], positions % capacity], 0))


@STATIC_KERNELS.register(ops.linear_attention)
def linear_attention(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    time_steps: Tensor,
    betas: Tensor | None,
    recurrence: ops.Recurrence,
    states: Tensor,
    batch: ops.ForwardBatch,
) -> Tensor:
    """Every token steps at once. Each round hands the results on, and so puts one more token of a sequence right."""
    inputs = ScanInputs.of(q, k, v, time_steps, betas, recurrence)
    capacity = states.shape[1]
    slots = batch.slots.long()
    positions = batch.positions.long()
    stored = torch.where(positions[:, None, None, None] > 0, states[slots, (positions - 1) % capacity], 0)
    follows = (slots == slots.roll(1)) & (positions == positions.roll(1) + 1)
    state, output = inputs.step(stored, slice(None))
    for _ in range(batch.max_query_len - 1):
        state, output = inputs.step(torch.where(follows[:, None, None, None], state.roll(1, 0), stored), slice(None))
    states[slots, positions % capacity] = state
    return output


@STATIC_KERNELS.register(ops.experts)
def experts(
    backend: Backend,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    moe: ops.Experts,
    residual: Tensor | None = None,
) -> Tensor:
    """Gathers each choice's matrices. All the experts must be on this rank."""

    def matmul(rows: Tensor, weight: ops.PackedWeight) -> Tensor:
        assert isinstance(weight, RowMajorWeight)
        # Written as a sum, so that a compiler fuses the gather into it.
        return (weight.gather_matrices(topk_ids, x.dtype) * rows[:, :, None]).sum(3)

    y = moe.mlp(x[:, None], topk_weights[:, :, None], topk_ids, matmul).sum(1)
    return y if residual is None else y + residual


def _all_entries(ratio: int, batch: ops.ForwardBatch) -> Tensor:
    """[tokens, entries]: the index of every entry that a sequence of this batch could have."""
    count = max(1, batch.max_seq_len // ratio)
    return torch.arange(count, device=batch.slots.device).expand(len(batch.slots), -1)


def _scatter(cache: ops.KVTensor, slots: Tensor, positions: Tensor, x: Tensor) -> None:  # x: [tokens, heads, dim]
    codes, scales = quantize_kv(x, cache.data.dtype, cache.static_scale)
    pages, offsets = cache.locate(slots, positions)
    cache.data[pages, :, offsets] = codes
    if cache.scales is not None and scales is not None:
        cache.scales[pages, :, offsets] = scales


def _gather(cache: ops.KVTensor, slots: Tensor, positions: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[tokens, heads, positions, dim]"""
    pages, offsets = cache.locate(slots[:, None], positions)
    heads = torch.arange(cache.num_heads, device=slots.device)
    index = pages[:, None], heads[:, None], offsets[:, None]
    if cache.scales is None:
        return cache.data[index].to(dtype)
    return dequantize_kv(cache.data[index], cache.scales[index]).to(dtype)
