"""Decode steps for a compiler or a CUDA graph: every shape is fixed, and no value is read by the host.

Most references are like that already. These are the forms of the others. They take each token by itself, so a step
may be padded by repeating its last token.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lamina import ops
from lamina.ops.compression import best_entries, finish_entries
from lamina.ops.dispatch import Op
from lamina.ops.kv_formats import decode, encode


def rope_store(
    q: Tensor, k: Tensor, v: Tensor | None, rotation: ops.Rotation | None, kv: ops.KV, step: ops.ForwardBatch
) -> Tensor:
    slots = step.positions % kv.keys.slots
    _scatter(kv.keys, step.rows, slots, ops.rope(k, rotation))
    if v is not None:
        _scatter(kv.values, step.rows, slots, v)
    return ops.rope(q, rotation)


def attention(
    q: Tensor,
    kv: ops.KV,
    reach: ops.AttentionWindow,
    scoring: ops.Scoring,
    step: ops.ForwardBatch,
    staged: None,
    pooled: ops.Pooled | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    own = step.positions[:, None]
    wanted = own - torch.arange(min(step.width, reach.limit or step.width), device=q.device)
    visible = wanted >= reach.first_visible(own)
    positions = torch.where(visible, wanted, own)  # An unwritten slot may hold NaN, so even a hidden read avoids it.
    slots = positions % kv.keys.slots
    keys = _gather(kv.keys, step.rows, slots, dtype)
    values = keys[..., : kv.values.data.shape[3]] if kv.shared else _gather(kv.values, step.rows, slots, dtype)
    if scoring.key_bias:
        keys = keys + scoring.key_bias.at(positions.flatten()).unflatten(1, positions.shape).transpose(0, 1)
    if pooled:
        picks = _first_entries(pooled.pool, step) if pooled.picks is None else pooled.picks
        seen = (picks >= 0) & (picks < (own + 1) // pooled.pool.rate)
        entries = torch.where(seen[:, None, :, None], _gather(pooled.pool.entries, step.rows, picks.clamp(min=0)), 0)
        keys = values = torch.cat([keys, entries], dim=2)
        visible = torch.cat([visible, seen], dim=1)
    q, visible = q.unflatten(1, (keys.shape[1], -1)), visible[:, None, None]  # A KV head's queries, as a sequence.
    if step.options.fused and scoring.softcap is None and scoring.slopes is None and scoring.sinks is None:
        out = scaled_dot_product_attention(q.to(dtype), keys.to(dtype), values.to(dtype), visible, scale=scoring.scale)
        return out.flatten(1, 2).float().contiguous()
    scores = q @ keys.float().mT
    if scoring.slopes is not None:
        bias = scoring.slopes.bfloat16().view(*q.shape[1:3], 1) * positions.bfloat16()[:, None, None]
        scores = scores + bias
    scores = ops.soft_cap(scores * scoring.scale, scoring.softcap) if scoring.softcap else scores * scoring.scale
    scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.view(*q.shape[1:3], 1).expand(len(q), -1, -1, -1)], dim=3)
    return (scores.softmax(3)[..., : keys.shape[2]] @ values.float()).flatten(1, 2)


def _compress(x: Tensor, pooling: ops.Pooling, pool: ops.Pool, step: ops.ForwardBatch) -> tuple[()]:
    slots, rows = pool.recent.shape[1], step.rows.long()
    pool.recent[rows, step.positions.long() % slots] = x
    positions = step.positions[:, None] + torch.arange(1 - pool.parts * pool.rate, 1, device=x.device)
    tokens = torch.where(positions[:, :, None] >= 0, pool.recent[rows[:, None], positions % slots], 0)
    groups, finishes = step.positions // pool.rate, (step.positions + 1) % pool.rate == 0
    spare = pool.entries.slots - 1  # It takes what the tokens that finish no group compute.
    _scatter(pool.entries, rows, torch.where(finishes, groups, spare), finish_entries(tokens, groups, pooling, pool))
    return ()


def _pick_entries(q: Tensor, weights: Tensor, pool: ops.Pool, top_k: int, step: ops.ForwardBatch) -> Tensor:
    entries = _gather(pool.entries, step.rows, _first_entries(pool, step))[:, 0]
    return best_entries(q, weights, entries, step.positions, pool.rate, top_k)


def _experts(x: Tensor, choices: Tensor, weights: Tensor, bank: ops.Experts, residual: Tensor | None = None) -> Tensor:
    def product(
        matrix: ops.PackedWeight, y: Tensor
    ) -> Tensor:  # Written as a sum, so that a compiler fuses the gather in.
        return (matrix.groups(len(bank.held), choices) * y[:, :, None]).sum(3)

    weights = weights[:, :, None]
    y = bank.gating(product(bank.up, x[:, None] * weights if bank.weigh_input else x[:, None]))
    y = product(bank.down, y)[:, :, : x.shape[1]]
    y = (y if bank.weigh_input else y * weights).sum(1)
    return y if residual is None else y + residual


def _first_entries(pool: ops.Pool, step: ops.ForwardBatch) -> Tensor:
    return torch.arange(max(1, step.width // pool.rate), device=step.rows.device).expand(len(step.rows), -1)


def _scatter(store: ops.KVTensor, rows: Tensor, slots: Tensor, x: Tensor) -> None:  # x: [tokens, heads, dim]
    for tensor, new in zip(store.tensors(), encode(x, store.data.dtype, store.fixed_scale), strict=False):
        assert new is not None
        tensor[rows.long(), :, slots.long()] = new


def _gather(store: ops.KVTensor, rows: Tensor, slots: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """[tokens, heads, slots, dim]"""
    index = rows[:, None, None], torch.arange(store.data.shape[1], device=rows.device)[:, None], slots[:, None]
    return (store.data[index] if store.scales is None else decode(store.data[index], store.scales[index])).to(dtype)


FORMS: dict[Op[..., Any], Callable[..., Any]] = {
    ops.rope_store: rope_store,
    ops.attention: attention,
    ops.compress: _compress,
    ops.pick_entries: _pick_entries,
    ops.experts: _experts,
}
