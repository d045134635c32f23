"""Chooses each row's token by its own filter and random number, in one launch.

Every filter keeps the scores from some cutoff up. A cheap lower bound on that leaves few candidates, among which the
exact cutoffs are then searched.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher
from lamina.backends.triton.kernels.numerics import INFINITY
from lamina.backends.triton.kernels.selection import Softmax, cutoff_for, mass_from, weigh
from lamina.ops import sampling
from lamina.utils.numbers import next_power_of_two

TINY = tl.constexpr(sampling.TINY)
NUM_PARAMETERS = tl.constexpr(6)  # as `sample` lists them
BLOCK = 4096
GREEDY = -1.0  # in place of a draw


@triton.jit
def _lane_maxima(row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Of the tokens that are equal modulo `BLOCK`: the best score, with NaN above all, and the first that has it."""
    tokens = tl.arange(0, BLOCK)
    maxima = tl.load(row + tokens, tokens < VOCAB, -INFINITY)
    for start in tl.range(BLOCK, VOCAB, BLOCK, loop_unroll_factor=4):
        later = start + tl.arange(0, BLOCK)
        scores = tl.load(row + later, later < VOCAB, -INFINITY)
        is_better = (scores > maxima) | (scores != scores)
        maxima = tl.where(is_better, scores, maxima)
        tokens = tl.where(is_better, later, tokens)
    return maxima, tokens


@triton.jit
def _gather_candidates(
    row: tl.tensor, bound: tl.tensor, scores: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Lists the tokens that score at least `bound`, in order of id. Returns how many there are."""
    count = 0
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        block = tl.load(row + ids, ids < VOCAB, -INFINITY)
        kept = (block >= bound) & (block > -INFINITY)
        places = count + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(scores + places, block, kept)
        tl.store(tokens + places, ids, kept)
        count += tl.sum(kept.to(tl.int32), 0)
    return count


@triton.jit
def _kept_weights(
    scores: tl.tensor, indices: tl.tensor, count: tl.tensor, cutoff: tl.tensor, softmax: Softmax
) -> tl.tensor:
    block = tl.load(scores + indices, indices < count, -INFINITY)
    weights = weigh(block, softmax)
    return tl.where((block >= cutoff) & (weights >= TINY), weights, 0.0).to(tl.float64)


@triton.jit
def _pick(
    scores: tl.tensor, count: tl.tensor, cutoff: tl.tensor, softmax: Softmax, draw: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The first candidate at which the running sum of weights passes the draw's share of them all."""
    total = tl.full((), 0.0, tl.float64)
    for start in range(0, count, BLOCK):
        total += tl.sum(_kept_weights(scores, start + tl.arange(0, BLOCK), count, cutoff, softmax), 0)
    remaining = draw * total
    picked = count
    last = 0  # It stands in if rounding leaves the sum short.
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        weights = _kept_weights(scores, indices, count, cutoff, softmax)
        passes = (weights > 0) & (tl.cumsum(weights, 0) > remaining)
        picked = tl.minimum(picked, tl.min(tl.where(passes, indices, count), 0))
        last = tl.maximum(last, tl.max(tl.where(weights > 0, indices, 0), 0))
        remaining -= tl.sum(weights, 0)
    return tl.minimum(picked, last)


@triton.jit
def sample_kernel(
    all_scores: tl.tensor,
    parameters: tl.tensor,
    candidate_scores: tl.tensor,
    candidate_tokens: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each row. Without `parameters`, all are greedy."""
    index = tl.program_id(0).to(tl.int64)
    row = all_scores + index * VOCAB
    maxima, tokens = _lane_maxima(row, VOCAB, BLOCK)
    is_nan = maxima != maxima
    best = tl.max(tl.where(is_nan, INFINITY, maxima), 0)
    token = tl.min(tl.where(is_nan | (maxima == best), tokens, VOCAB), 0)
    best = tl.where(tl.max(is_nan.to(tl.int32), 0) > 0, float("nan"), best)

    if parameters is not None:
        own = parameters + index * NUM_PARAMETERS
        draw = tl.load(own)
        if (draw >= 0) & (tl.abs(best) < INFINITY):
            softmax = Softmax(best, tl.load(own + 1).to(tl.float32))
            top_k = tl.load(own + 2).to(tl.float32)
            top_p = tl.load(own + 3).to(tl.float32)
            min_p = tl.load(own + 4).to(tl.float32)
            min_tokens = tl.load(own + 5).to(tl.float32)
            scores = candidate_scores + index * VOCAB
            ids = candidate_tokens + index * VOCAB

            bound = -INFINITY
            total = 0.0
            if top_k > 0:  # That many lanes have a maximum of at least the bound, so no lower score is among the best.
                lanes = tl.arange(0, BLOCK)
                tl.store(scores + lanes, maxima, lanes < VOCAB)
                tl.debug_barrier()
                bound = cutoff_for(scores, tl.minimum(BLOCK, VOCAB), top_k, None, BLOCK)
                tl.debug_barrier()
            elif top_p < 1:
                total = mass_from(row, VOCAB, bound, softmax, BLOCK)
                if min_tokens == 1:  # The tokens below this bound weigh under half of 1 - top_p all together.
                    bound = best + softmax.temperature * tl.log((1 - top_p) * total / (2 * VOCAB))
            count = _gather_candidates(row, bound, scores, ids, VOCAB, BLOCK)
            tl.debug_barrier()

            cutoff = -INFINITY
            if top_k > 0:
                cutoff = cutoff_for(scores, count, top_k, None, BLOCK)
                total = mass_from(scores, count, cutoff, softmax, BLOCK)
            if top_p < 1:
                cutoff = tl.maximum(cutoff, cutoff_for(scores, count, tl.maximum(top_p * total, 1.0), softmax, BLOCK))
            if min_p > 0:
                cutoff = tl.maximum(cutoff, best + softmax.temperature * tl.log(min_p))
            if min_tokens > 1:
                cutoff = tl.minimum(cutoff, cutoff_for(scores, count, min_tokens, None, BLOCK))
            token = tl.load(ids + _pick(scores, count, cutoff, softmax, draw, BLOCK))
    tl.store(out + 2 * index, token.to(tl.float64))
    tl.store(out + 2 * index + 1, best.to(tl.float64))


@KERNELS.register(ops.sample)
def sample(dispatcher: TritonDispatcher, rows: Sequence[Tensor], draws: Sequence[ops.Draw | None]) -> Tensor:
    scores = rows[0].contiguous()[None] if len(rows) == 1 else torch.stack(list(rows))
    vocab_size = scores.shape[1]
    for_sampling: tuple[Tensor | None, ...] = (None, None, None)
    if any(draws):
        table = torch.tensor([_parameters(draw, vocab_size) for draw in draws], dtype=torch.float64)
        candidates = torch.empty_like(scores), torch.empty_like(scores, dtype=torch.int32)
        for_sampling = table.to(scores.device, non_blocking=True), *candidates
    out = dispatcher.empty(scores, len(rows), 2, dtype=torch.float64)
    block = min(BLOCK, next_power_of_two(vocab_size))
    dispatcher.launch(
        sample_kernel, (len(rows),), scores, *for_sampling, out, VOCAB=vocab_size, BLOCK=block, num_warps=16
    )
    return out


def _parameters(draw: ops.Draw | None, vocab_size: int) -> list[float]:
    kept = draw.token_filter if draw else ops.TokenFilter()
    top_k = max(kept.top_k, kept.min_tokens) if kept.top_k else 0
    return [
        draw.number if draw else GREEDY,
        min(max(kept.temperature, sampling.TINY), torch.finfo(torch.float32).max),
        top_k if top_k < vocab_size else 0,
        kept.top_p,
        kept.min_p,
        kept.min_tokens,
    ]
