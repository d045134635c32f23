"""Sampling in NumPy, a row at a time. It looks only at the best few tokens, where the reference sorts them all."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lamina import ops
from lamina.backends.dispatch import KernelTable
from lamina.ops.sampling import TINY

SAMPLING_KERNELS = KernelTable()  # for every back end that computes on the host
PREFILTER_BUCKET = 32  # scores
# [256, 8]: for each bit of a byte, what `fmin` ignores if it is set, and otherwise what `fmin` always takes.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
CEILINGS = np.where(_BITS, np.nan, -np.inf).astype(np.float32)


@SAMPLING_KERNELS.register(ops.mask_scores)
def mask_scores(_: object, scores: Tensor, allowed: Tensor) -> Tensor:
    ceilings = CEILINGS.take(allowed.numpy(), axis=0).ravel()[: len(scores)]
    return torch.from_numpy(np.fmin(scores.numpy(), ceilings, out=ceilings))


@SAMPLING_KERNELS.register(ops.sampling_weights)
def sampling_weights(_: object, scores: Tensor, token_filter: ops.TokenFilter) -> Tensor:
    out = np.zeros(scores.shape, dtype=np.float32)
    for row, row_scores in zip(out, scores.numpy(), strict=True):
        tokens, weights = _candidates(row_scores, token_filter)
        row[tokens] = weights
    return torch.from_numpy(out)


@SAMPLING_KERNELS.register(ops.sample)
def sample(_: object, rows: Sequence[Tensor], draws: Sequence[ops.Draw | None]) -> Tensor:
    chosen = np.empty((len(rows), 2))
    for index, (row, draw) in enumerate(zip(rows, draws, strict=True)):
        scores = row.numpy()
        token = int(scores.argmax())
        best = float(scores[token])
        if draw and math.isfinite(best):
            tokens, weights = _candidates(scores, draw.token_filter)
            sums = weights.cumsum(dtype=np.float64)
            token = int(tokens[np.searchsorted(sums, draw.number * sums[-1])])
        chosen[index] = token, best
    return torch.from_numpy(chosen)


def _candidates(scores: np.ndarray, token_filter: ops.TokenFilter) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that the filter leaves, in order of id, with their weights."""
    top_k = max(token_filter.top_k, token_filter.min_tokens)
    tokens = None
    if token_filter.top_k and top_k < len(scores):
        tokens = _top_k(scores, top_k)
        scores = scores[tokens]
    weights = scores - scores.max()
    if token_filter.temperature != 1:
        with np.errstate(over="ignore"):
            weights /= np.float32(max(token_filter.temperature, TINY))
    np.exp(weights, out=weights)
    cutoff = max(token_filter.min_p, _top_p_cutoff(weights, token_filter.top_p))
    if token_filter.min_tokens > 1:
        cutoff = min(cutoff, np.sort(weights)[-token_filter.min_tokens :][0])
    kept = np.flatnonzero(weights >= max(cutoff, TINY))
    return kept if tokens is None else tokens[kept], weights[kept]


def _top_k(scores: np.ndarray, count: int) -> np.ndarray:
    """The tokens with the `count` highest scores, and any that tie with those."""
    if len(scores) < PREFILTER_BUCKET * count:
        tokens = np.arange(len(scores))
    else:
        # `count` buckets have a maximum of at least the bound, so no lower score can be among the best.
        maxima = scores[: len(scores) // PREFILTER_BUCKET * PREFILTER_BUCKET].reshape(PREFILTER_BUCKET, -1).max(0)
        bound = np.partition(maxima, -count)[-count]
        tokens = np.flatnonzero(scores >= bound)
    scores = scores[tokens]
    return tokens[scores >= np.partition(scores, -count)[-count]]


def _top_p_cutoff(weights: np.ndarray, top_p: float) -> float:
    """The smallest weight that top-p keeps."""
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # Sorting the heaviest few is usually enough. Those below the second bound weigh under 1 - top_p all together.
    for bound in (1e-3, min(1.0, (1 - top_p) * total / len(weights))):
        descending = np.sort(weights[weights >= bound])[::-1]
        last_kept = int(np.searchsorted(descending.cumsum(dtype=np.float64), top_p * total))
        if last_kept < len(descending):
            break
    return float(descending[min(last_kept, len(descending) - 1)])
