"""Compressed attention's entries: pooling tokens into them, and picking the ones that a query should see."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.kv import KV, KVTensor, describe_heads, describe_placement
from lamina.ops.norm import norm
from lamina.ops.rope import Rotation, rope, rope_angles
from lamina.ops.step import ForwardBatch
from lamina.ops.tape import Tape


@dataclass(frozen=True)
class Pool:
    """Entry i of a row stands for its tokens from i * rate, and exists once the last of those has arrived."""

    rate: int
    overlap: bool  # An entry also pools the group before its own, through the first part of each token.
    entries: KVTensor  # of one head
    recent: Tensor  # [rows, slots, 2 * parts * dim]: a ring of the tokens that are still to be pooled

    @property
    def parts(self) -> int:
        return 1 + self.overlap


@dataclass(frozen=True)
class Pooling:
    """The learned side of it."""

    position_bias: Tensor  # [rate, parts * dim], added to the gates
    norm_weight: Tensor
    eps: float
    frequencies: Tensor  # An entry's last channels turn, by the position of its first token.
    rope_scale: float


@dataclass(frozen=True)
class Pooled:
    """What attention sees beside its window."""

    pool: Pool
    picks: Tensor | None = None  # int32 [tokens, top_k], where -1 is none. Without it, every entry is seen.

    def first_tokens(self, count: int) -> "Pooled":
        return replace(self, picks=None if self.picks is None else self.picks[:count])


@Op
def compress(x: Tensor, pooling: Pooling, pool: Pool, step: ForwardBatch) -> tuple[()]:
    """Takes each token's values and then gates, [tokens, 2 * parts * dim], and stores the entries that they finish."""
    rate, dim, slots = pool.rate, pool.entries.data.shape[3], pool.recent.shape[1]
    for run in step.runs():
        start, stop = run.positions.start, run.positions.stop
        groups = torch.arange(start // rate, stop // rate, device=x.device)
        if len(groups):
            earlier = torch.arange((start // rate - pool.overlap) * rate, start, device=x.device)
            past = torch.where(earlier[:, None] >= 0, pool.recent[run.row, earlier % slots], 0)
            tokens = torch.cat([past, x[run.tokens].float()])[: (len(groups) + pool.overlap) * rate]
            entries = finish_entries(tokens.unfold(0, pool.parts * rate, rate).mT, groups, pooling, pool)
            pool.entries.write(run.row, groups, entries.view(-1, 1, dim))
        kept = torch.arange(max(start, stop - slots), stop, device=x.device)
        pool.recent[run.row, kept % slots] = x[run.tokens][-len(kept) :].float()
    return ()


def finish_entries(tokens: Tensor, groups: Tensor, pooling: Pooling, pool: Pool) -> Tensor:
    """From the tokens of some groups, [groups, parts * rate, 2 * parts * dim], to their entries [groups, 1, dim]."""
    values, gates = tokens.chunk(2, dim=2)
    gates = gates + pooling.position_bias.repeat(pool.parts, 1)
    if pool.overlap:
        rate, dim = pool.rate, values.shape[2] // 2
        before = gates[:, :rate, :dim].masked_fill(groups[:, None, None] == 0, -torch.inf)
        gates = torch.cat([before, gates[:, rate:, dim:]], dim=1)
        values = torch.cat([values[:, :rate, :dim], values[:, rate:, dim:]], dim=1)
    entries = norm((values * gates.softmax(1)).sum(1, keepdim=True), pooling.norm_weight, None, pooling.eps, False)
    angles = rope_angles(groups * pool.rate, pooling.frequencies, pooling.rope_scale)
    return rope(entries, Rotation(angles, interleaved=True, offset=entries.shape[2] - 2 * angles.shape[2]))


@compress.kernel
def _(tape: Tape, x: Tensor, pooling: Pooling, pool: Pool, step: ForwardBatch) -> tuple[()] | None:
    (rows, _, _, dim), slots, pairs = pool.entries.data.shape, pool.recent.shape[1], len(pooling.frequencies)
    if dim > native.lib.MAX_HEAD_DIM:
        return None
    native.check(2 * pairs <= dim and pool.rate >= 1, "every rotated pair inside an entry")
    entry = native.lib.Compress(
        x=tape.address(x, len(step.rows), 2 * pool.parts * dim, strided=1),
        x_stride=x.stride(0),
        placement=describe_placement(tape, step, KV.sharing(pool.entries, dim)),
        rate=pool.rate,
        overlap=pool.overlap,
        position_bias=tape.address(pooling.position_bias, pool.rate, pool.parts * dim),
        norm_weight=tape.address(pooling.norm_weight, dim),
        eps=pooling.eps,
        frequencies=tape.address(pooling.frequencies, pairs),
        pairs=pairs,
        rope_scale=pooling.rope_scale,
        recent=tape.address(pool.recent, rows, slots, x.shape[1]),
        slots=slots,
        entries=tape.described(pool.entries),
    )
    tape.add(entry)
    return ()


@Op
def pick_entries(q: Tensor, weights: Tensor, pool: Pool, top_k: int, step: ForwardBatch) -> Tensor:
    """For each token, the finished entries with the highest sum over heads of weight * relu(query . entry)."""
    picks = torch.full((len(q), top_k), -1, dtype=torch.int32, device=q.device)
    for run in step.runs():
        entries = pool.entries.read(run.row, torch.arange(run.positions.stop // pool.rate, device=q.device))[0]
        best = best_entries(q[run.tokens], weights[run.tokens], entries, step.positions[run.tokens], pool.rate, top_k)
        picks[run.tokens, : best.shape[1]] = best
    return picks


def best_entries(q: Tensor, weights: Tensor, entries: Tensor, positions: Tensor, rate: int, top_k: int) -> Tensor:
    """`entries` is [count, dim], or [tokens, count, dim]. Of equal scores, the earlier entry wins."""
    scores = ((q.float() @ entries.mT).relu() * weights.float()[:, :, None]).sum(1)
    unfinished = torch.arange(scores.shape[1], device=q.device) >= (positions[:, None] + 1) // rate
    best = scores.masked_fill(unfinished, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :top_k]
    return best.masked_fill(unfinished.gather(1, best), -1).int()


@pick_entries.kernel
def _(tape: Tape, q: Tensor, weights: Tensor, pool: Pool, top_k: int, step: ForwardBatch) -> Tensor | None:
    tokens, heads, (_, _, slots, dim) = len(step.rows), q.shape[1], pool.entries.data.shape
    if dim > native.lib.MAX_HEAD_DIM:
        return None
    native.check(top_k >= 1 and pool.rate >= 1, "an entry to pick")
    out, scores = tape.empty(tokens, top_k, dtype=torch.int32), tape.empty(tape.kernels.threads, slots)
    entry = native.lib.PickEntries(
        queries=describe_heads(tape, q, tokens, heads, dim),
        weights=tape.address(weights, tokens, heads, strided=1),
        weight_stride=weights.stride(0),
        placement=describe_placement(tape, step, KV.sharing(pool.entries, dim)),
        entries=tape.described(pool.entries),
        rate=pool.rate,
        top_k=top_k,
        scores=scores.data_ptr(),
        out=out.data_ptr(),
    )
    tape.add(entry)
    return out
