"""Finds where the best of many scores end, without sorting them. Sampling and DeepSeek-V4's indexer need that."""

from typing import NamedTuple

import triton
import triton.language as tl

from lamina.backends.triton.kernels.numerics import INFINITY

LOWEST_RANK = tl.constexpr(-(2**31))


class Softmax(NamedTuple):
    """A score weighs exp((score - best) / temperature)."""

    best: tl.tensor
    temperature: tl.tensor


@triton.jit
def weigh(scores: tl.tensor, softmax: Softmax) -> tl.tensor:
    return tl.exp(tl.div_rn(scores - softmax.best, softmax.temperature))


@triton.jit
def mass_from(
    scores: tl.tensor, count: tl.tensor, cutoff: tl.tensor, softmax: Softmax, BLOCK: tl.constexpr
) -> tl.tensor:
    """What the scores from `cutoff` up weigh together. Without a softmax, each weighs 1."""
    masses = tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        block = tl.load(scores + indices, indices < count, float("nan"))
        if softmax is not None:
            masses += tl.where(block >= cutoff, weigh(block, softmax), 0.0)
        else:
            masses += tl.where(block >= cutoff, 1.0, 0.0)
    return tl.sum(masses, 0)


@triton.jit
def _float_at(rank: tl.tensor) -> tl.tensor:
    """The floats in their order, numbered by int32s in theirs."""
    return tl.where(rank < 0, rank ^ 0x7FFFFFFF, rank).to(tl.float32, bitcast=True)


@triton.jit
def cutoff_for(
    scores: tl.tensor, count: tl.tensor, mass: tl.tensor, softmax: Softmax, BLOCK: tl.constexpr
) -> tl.tensor:
    """The highest score from which up they weigh at least `mass`, or -inf. It is found bit by bit."""
    rank = tl.full((), LOWEST_RANK, tl.int32)
    for bit in range(32):
        trial = rank ^ (tl.full((), 1, tl.int32) << (31 - bit))
        rank = tl.where(mass_from(scores, count, _float_at(trial), softmax, BLOCK) >= mass, trial, rank)
    return tl.where(rank == LOWEST_RANK, -INFINITY, _float_at(rank))
