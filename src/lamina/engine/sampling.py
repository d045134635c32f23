"""From a row's logits to its next token. The processors and their order are transformers'."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from lamina.engine.options import Options
from lamina.engine.sequence import Sequence

SIEVE = 32  # scores in a group
TINY = float(np.finfo(np.float32).tiny)


def likeliest(logits: Tensor) -> int:
    return int(logits.float().numpy().argmax() if logits.is_cpu else logits.argmax())  # NumPy's is many times faster.


def banned_tokens(sequence: Sequence, options: Options, vocab_size: int) -> list[int]:
    tokens = sequence.tokens
    banned = [
        word[-1]
        for word in options.bad_words_ids
        if (word[0] not in options.eos_token_id if len(word) == 1 else tuple(tokens[1 - len(word) :]) == word[:-1])
    ]
    if sequence.generated < options.min_new_tokens:
        banned += (token for token in options.eos_token_id if token < vocab_size)
    return banned


def penalised(scores: np.ndarray, sequence: Sequence, options: Options) -> np.ndarray:
    """Applies what depends on the sequence so far. `scores` itself is left alone."""
    banned = banned_tokens(sequence, options, len(scores))
    if not banned and options.repetition_penalty == 1:
        return scores
    scores = scores.copy()
    if (penalty := options.repetition_penalty) != 1:
        indices = np.array(sequence.tokens)
        seen = scores[indices]
        scores[indices] = np.where(seen < 0, seen * penalty, seen / penalty)
    scores[banned] = -np.inf
    return scores


def candidates(scores: np.ndarray, options: Options, at_least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that top-k, top-p and min-p leave, in order of id, with their unnormalised probabilities."""
    top_k = max(options.top_k, at_least)
    tokens = _best(scores, top_k) if options.top_k and top_k < len(scores) else None
    scores = scores if tokens is None else scores[tokens]
    weights = scores - scores.max()
    if options.temperature != 1:
        with np.errstate(over="ignore"):
            weights /= np.float32(max(options.temperature, TINY))
    np.exp(weights, out=weights)
    floor = max(options.min_p, _nucleus_floor(weights, options.top_p))  # The likeliest token weighs 1.
    if at_least > 1:
        floor = min(floor, np.sort(weights)[-at_least:][0])
    kept = np.flatnonzero(weights >= max(floor, TINY))
    return kept if tokens is None else tokens[kept], weights[kept]


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The tokens with the `count` highest scores, and any that tie with those."""
    if len(scores) < SIEVE * count:
        tokens = np.arange(len(scores))
    else:  # `count` groups have a peak of at least this, so no lower score can be among them.
        peaks = scores[: len(scores) // SIEVE * SIEVE].reshape(SIEVE, -1).max(0)
        tokens = np.flatnonzero(scores >= np.partition(peaks, -count)[-count])
    scores = scores[tokens]
    return tokens[scores >= np.partition(scores, -count)[-count]]


def _nucleus_floor(weights: np.ndarray, top_p: float) -> float:
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # The heaviest few are usually enough. Tokens below the second bound weigh less than 1 - top_p all together.
    for least in (1e-3, min(1.0, (1 - top_p) * total / len(weights))):
        heavy = np.sort(weights[weights >= least])[::-1]
        if (last := int(np.searchsorted(heavy.cumsum(dtype=np.float64), top_p * total))) < len(heavy):
            break
    return float(heavy[min(last, len(heavy) - 1)])


def random_streams(sequences: Iterable[Sequence], seed: int | None) -> dict[Sequence, np.random.Generator]:
    """One for each sequence. It depends on the prompt and not on its batch mates, yet repeats of a prompt differ."""
    entropy, repeats, streams = np.random.SeedSequence(seed).entropy, Counter[int](), {}
    for sequence in sequences:
        prompt = zlib.crc32(np.array(sequence.tokens, dtype="<i4").tobytes())
        streams[sequence] = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(prompt, repeats[prompt])))
        repeats[prompt] += 1
    return streams


def choose(logits: np.ndarray, sequence: Sequence, options: Options, draw: float | None) -> tuple[int, float]:
    """The likeliest token, or with a random number in [0, 1) a sampled one; and the best score."""
    scores = penalised(logits, sequence, options)
    token = int(scores.argmax())
    best = float(scores[token])
    if draw is not None and math.isfinite(best):
        tokens, weights = candidates(scores, options)
        bounds = weights.cumsum(dtype=np.float64)
        token = int(tokens[np.searchsorted(bounds, draw * bounds[-1])])
    return token, best
