"""Causal attention over a cache, reading only the entries that each query can see."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.kv import KV, Reach, describe_heads, describe_placement
from lamina.ops.step import AttentionOptions, Run, Step
from lamina.ops.tape import Tape

SPLIT_TOKENS = 16  # A step of more tokens has work for every thread without cutting along the keys.


@dataclass(frozen=True)
class Scoring:
    scale: float
    softcap: float | None = None
    slopes: Tensor | None = None  # [heads]: ALiBi, rounded to bfloat16 as in training, and added before the scale


@Op
def attention(q: Tensor, kv: KV, reach: Reach, scoring: Scoring, step: Step, staged: KV | None = None) -> Tensor:
    """[tokens, heads, dim] in and out. The step's own entries are in `kv` already, or else in `staged`."""
    outputs = []
    for run in step.runs():
        first = reach.first_visible(run.positions.start)
        keys, values = _visible_entries(kv, staged, run, first)
        size = step.options.query_chunk or len(run.positions)
        for start in range(0, len(run.positions), size):
            positions = run.positions[start : start + size]
            seen = range(first, positions.stop)
            queries = q[run.tokens][start : start + size].transpose(0, 1)
            mask = _mask(positions, seen, reach, step.options, q.device)
            out = _attend(queries, keys[:, : len(seen)], values[:, : len(seen)], seen, mask, scoring, step.options)
            outputs.append(out.transpose(0, 1))
    return torch.cat(outputs)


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


def _mask(queries: range, keys: range, reach: Reach, options: AttentionOptions, device: torch.device) -> Tensor | None:
    """[queries, keys], true where visible; None where the fused op's own causal mode is exact."""
    plainly_causal = reach.first_visible(queries[-1]) == keys.start and len(queries) in (1, len(keys))
    if plainly_causal and options.implicit_mask:
        return None
    query = torch.arange(queries.start, queries.stop, device=device)[:, None]
    key = torch.arange(keys.start, keys.stop, device=device)
    return (key <= query) & (key >= reach.first_visible(query))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, keys: range, mask: Tensor | None, scoring: Scoring, options: AttentionOptions
) -> Tensor:  # [heads, queries, dim]
    if options.fused and scoring.softcap is None and scoring.slopes is None:
        causal = mask is None and q.shape[1] > 1
        return scaled_dot_product_attention(
            q[None], k[None], v[None], mask, is_causal=causal, scale=scoring.scale, enable_gqa=True
        )[0]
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
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return (weights.view(len(k), -1, len(keys)) @ v).view(heads, queries, -1)


@attention.kernel
def _(
    tape: Tape, q: Tensor, kv: KV, reach: Reach, scoring: Scoring, step: Step, staged: KV | None = None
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
        keys=kv.keys.describe(tape),
        values=kv.values.describe(tape),
        window=reach.window or 0,
        chunk=reach.chunk or 0,
        scale=scoring.scale,
        softcap=scoring.softcap or 0.0,
        slopes=tape.address(scoring.slopes, heads),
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
        entry.staged_keys, entry.staged_values = staged.keys.describe(tape), staged.values.describe(tape)
    tape.add(entry)
    return out
