"""Causal attention over a cache, reading only the entries that each query can see."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lamina.ops import native
from lamina.ops.compression import Pooled
from lamina.ops.dispatch import Op
from lamina.ops.kv import KV, AttentionWindow, describe_heads, describe_placement
from lamina.ops.rope import Rotation, rope, rope_angles
from lamina.ops.step import AttentionOptions, ForwardBatch, Run
from lamina.ops.tape import Tape

SPLIT_TOKENS = 16  # A step of more tokens has work for every thread without cutting along the keys.


@dataclass(frozen=True)
class KeyBias:
    """A bias that was left out of the stored keys, and that RoPE would have turned with them."""

    values: Tensor  # [kv heads, dim]
    frequencies: Tensor  # [dim / 2]

    def at(self, positions: Tensor) -> Tensor:  # [kv heads, positions, dim]
        rotation = Rotation(rope_angles(positions, self.frequencies, 1.0))
        return rope(self.values.expand(len(positions), -1, -1), rotation).transpose(0, 1)


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None  # [heads]: ALiBi, rounded to bfloat16 as in training, and added before the scale
    sinks: Tensor | None = None  # [heads]: one more score each, with no value
    key_bias: KeyBias | None = None


@Op
def attention(
    q: Tensor,
    kv: KV,
    reach: AttentionWindow,
    scoring: Scoring,
    step: ForwardBatch,
    staged: KV | None = None,
    pooled: Pooled | None = None,
    dtype: torch.dtype = torch.float32,  # of fused attention's products
) -> Tensor:
    """[tokens, heads, dim] in and out. The step's own entries are in `kv` already, or else in `staged`."""
    outputs = []
    for run in step.runs():
        first = reach.first_visible(run.positions.start)
        keys, values = _visible_entries(kv, staged, run, first)
        if scoring.key_bias:
            keys = keys + scoring.key_bias.at(torch.arange(first, run.positions.stop, device=q.device))
        size = step.options.query_chunk or len(run.positions)
        for start in range(0, len(run.positions), size):
            positions = run.positions[start : start + size]
            seen, tokens = range(first, positions.stop), slice(run.tokens.start + start, run.tokens.stop)
            k, v = keys[:, : len(seen)], values[:, : len(seen)]
            mask = _mask(positions, seen, reach, step.options.implicit_mask and not pooled, q.device)
            if pooled and mask is not None:
                entries, visible = _pooled_entries(pooled, run.row, positions, tokens)
                k, v, mask = torch.cat([k, entries], 1), torch.cat([v, entries], 1), torch.cat([mask, visible], 1)
            queries = q[tokens][: len(positions)].transpose(0, 1).float()
            outputs.append(_attend(queries, k, v, seen, mask, scoring, step.options, dtype).transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def _pooled_entries(pooled: Pooled, row: int, positions: range, tokens: slice) -> tuple[Tensor, Tensor]:
    """The row's finished entries, [1, count, dim], and which of them each query sees."""
    rate, device = pooled.pool.rate, pooled.pool.recent.device
    slots = torch.arange(positions.stop // rate, device=device)
    visible = slots < torch.arange(positions.start + 1, positions.stop + 1, device=device)[:, None] // rate
    if pooled.picks is not None:
        picked = visible.new_zeros(len(positions), 1 + len(slots))  # Column 0 takes the picks of none.
        visible = picked.scatter_(1, 1 + pooled.picks[tokens][: len(positions)].long(), True)[:, 1:]
    return pooled.pool.entries.read(row, slots), visible


def _visible_entries(kv: KV, staged: KV | None, run: Run, first: int) -> tuple[Tensor, Tensor]:
    """Keys and values from position `first` to the run's end, each [kv heads, length, dim]."""
    device = kv.keys.data.device
    slots = torch.arange(first, run.positions.start if staged else run.positions.stop, device=device) % kv.keys.slots
    keys, values = kv.keys.read(run.row, slots), kv.values.read(run.row, slots)
    if staged:
        slots = torch.arange(run.tokens.start, run.tokens.stop, device=device)
        keys = torch.cat([keys, staged.keys.read(0, slots)], dim=1)
        values = torch.cat([values, staged.values.read(0, slots)], dim=1)
    return keys, values


def _mask(
    queries: range, keys: range, reach: AttentionWindow, may_be_implicit: bool, device: torch.device
) -> Tensor | None:
    """[queries, keys], true where visible; None where the fused op's own causal mode is exact."""
    plainly_causal = reach.first_visible(queries[-1]) == keys.start and len(queries) in (1, len(keys))
    if plainly_causal and may_be_implicit:
        return None
    query = torch.arange(queries.start, queries.stop, device=device)[:, None]
    key = torch.arange(keys.start, keys.stop, device=device)
    return (key <= query) & (key >= reach.first_visible(query))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: range,
    mask: Tensor | None,
    scoring: Scoring,
    options: AttentionOptions,
    dtype: torch.dtype,
) -> Tensor:  # [heads, queries, dim]
    if options.fused and scoring.softcap is None and scoring.slopes is None and scoring.sinks is None:
        causal = mask is None and q.shape[1] > 1
        q, k, v = (part[None].to(dtype) for part in (q, k, v))
        if mask is not None and q.is_cuda:  # There, no fused kernel is sure to take a mask with shared heads.
            k, v = (part[:, :, None].repeat(1, 1, q.shape[1] // part.shape[1], 1, 1).flatten(1, 2) for part in (k, v))
        shared = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scoring.scale, enable_gqa=shared)[0]
    heads, queries, _ = q.shape
    scores = (q.reshape(len(k), -1, q.shape[2]) @ k.mT).view(heads, queries, -1)
    if scoring.slopes is not None:
        positions = torch.arange(keys.start, keys.stop, device=q.device)
        scores = scores + scoring.slopes.bfloat16()[:, None, None] * positions.bfloat16()
    scores = scores * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if mask is None:
        mask = torch.ones_like(scores[0], dtype=torch.bool).tril(len(keys) - queries)
    scores = scores.masked_fill(~mask, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks[:, None, None].expand(-1, queries, 1)], dim=2)
    weights = scores.softmax(-1)[..., : k.shape[1]]
    return (weights.reshape(len(k), -1, k.shape[1]) @ v).view(heads, queries, -1)


@attention.kernel
def _(
    tape: Tape,
    q: Tensor,
    kv: KV,
    reach: AttentionWindow,
    scoring: Scoring,
    step: ForwardBatch,
    staged: KV | None = None,
    pooled: Pooled | None = None,
) -> Tensor | None:
    if not (step.options.fused and step.options.implicit_mask and kv.fits_kernels):
        return None
    tokens, heads = len(step.rows), q.shape[1]
    (_, kv_heads, _, key_dim), value_dim = kv.keys.data.shape, kv.values.data.shape[3]
    kv.check_shapes(tokens)
    native.check(heads % kv_heads == 0, "the same number of queries for each KV head")
    out = tape.empty(tokens, heads, value_dim)
    workspace = tape.empty(min(tokens, SPLIT_TOKENS) * heads * tape.kernels.threads * (value_dim + 2))
    entry = native.lib.Attention(
        queries=describe_heads(tape, q, tokens, heads, key_dim),
        placement=describe_placement(tape, step, kv),
        keys=tape.described(kv.keys),
        values=tape.described(kv.values),
        window=reach.window or 0,
        chunk=reach.chunk or 0,
        scale=scoring.scale,
        softcap=scoring.softcap or 0.0,
        slopes=tape.address(scoring.slopes, heads),
        sinks=tape.address(scoring.sinks, heads),
        fast_exp=step.options.fast_exp,
        out=out.data_ptr(),
        workspace=workspace.data_ptr(),
        workspace_floats=len(workspace),
    )
    if staged:
        staged.check_shapes(tokens)
        for own, cached in ((staged.keys.data, kv.keys.data), (staged.values.data, kv.values.data)):
            alike = own.shape[1::2] == cached.shape[1::2] and own.dtype == cached.dtype
            native.check(staged.staged and alike, "staged entries like the cache's")
        entry.staged_keys, entry.staged_values = tape.described(staged.keys), tape.described(staged.values)
    if pooled:
        entries = pooled.pool.entries
        alike = (
            kv_heads == 1 and key_dim == value_dim == entries.data.shape[3] and len(entries.data) == len(kv.keys.data)
        )
        native.check(alike and pooled.pool.rate >= 1 and not scoring.key_bias, "pooled entries like the cache's")
        entry.pooled, entry.rate = tape.described(entries), pooled.pool.rate
        if pooled.picks is not None:
            entry.top_k = pooled.picks.shape[1]
            entry.picks = tape.address(pooled.picks, tokens, entry.top_k, dtype=torch.int32)
    if scoring.key_bias:
        entry.key_bias = tape.address(scoring.key_bias.values, kv_heads, key_dim)
        entry.frequencies = tape.address(scoring.key_bias.frequencies, key_dim // 2)
    tape.add(entry)
    return out
