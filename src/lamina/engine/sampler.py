"""From requests' logits to their next tokens: penalties and bans here, and then the back end's `sample` op."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from lamina import ops
from lamina.backends import Backend
from lamina.engine.options import Options
from lamina.engine.request import Request
from lamina.errors import UsageError, notice


class Sampler:
    def __init__(self, backend: Backend, options: Options, requests: Iterable[Request]) -> None:
        self._backend = backend
        self._options = options
        self._filter = token_filter(options)
        self._generators = random_generators(requests, options.seed) if options.do_sample else {}
        self._has_noticed_nan = False

    def sample(self, requests: Sequence[Request], logits: Sequence[Tensor]) -> list[int]:
        """Each sampled token takes exactly one random number."""
        draws = [self._generators[request].random() for request in requests] if self._generators else []
        scores = apply_penalties([row.float() for row in logits], requests, self._options)
        chosen = self._backend.call(ops.sample, scores, self._filter, draws)
        for _, best_score in chosen:
            if best_score == -math.inf:
                raise UsageError("every token is banned at this step; shorten bad_words_ids or lower min_new_tokens")
            if math.isnan(best_score) and not self._has_noticed_nan:
                self._has_noticed_nan = True
                notice("the model gave NaN logits, so its output means nothing; check its weights")
        return [token for token, _ in chosen]


def argmax(backend: Backend, logits: Tensor) -> int:
    [(token, _)] = backend.call(ops.sample, [logits.float()], ops.TokenFilter(), [])
    return token


def token_filter(options: Options, min_tokens: int = 1) -> ops.TokenFilter:
    return ops.TokenFilter(options.temperature, options.top_k, options.top_p, options.min_p, min_tokens)


def apply_penalties(rows: Sequence[Tensor], requests: Sequence[Request], options: Options) -> Sequence[Tensor]:
    """Applies what depends on each request's tokens so far. The rows, each [vocab], are left as they are."""
    vocab_size = len(rows[0])
    penalty = options.repetition_penalty
    banned = [_banned_tokens(request, options, vocab_size) for request in requests]
    if penalty == 1 and not any(banned):
        return rows
    scores = torch.cat(list(rows))

    def flat_indices(tokens_by_row: list[list[int]]) -> Tensor:
        by_row = [np.array(tokens, dtype=np.int64) + row * vocab_size for row, tokens in enumerate(tokens_by_row)]
        return torch.from_numpy(np.concatenate(by_row)).to(scores.device)

    if penalty != 1:
        indices = flat_indices([request.tokens for request in requests])
        seen = scores[indices]
        scores[indices] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if any(banned):
        scores.index_fill_(0, flat_indices(banned), -torch.inf)
    return scores.split(vocab_size)


def _banned_tokens(request: Request, options: Options, vocab_size: int) -> list[int]:
    banned = []
    for *prefix, last in options.bad_words_ids:
        if prefix:
            if request.tokens[-len(prefix) :] == prefix:
                banned.append(last)
        elif last not in options.eos_token_id:  # As in transformers, a lone end token cannot be banned.
            banned.append(last)
    if request.num_generated < options.min_new_tokens:
        banned += (token for token in options.eos_token_id if token < vocab_size)
    return banned


def random_generators(requests: Iterable[Request], seed: int | None) -> dict[Request, np.random.Generator]:
    """One for each request. It depends on the prompt and not on the batch, yet repeats of a prompt differ."""
    entropy = np.random.SeedSequence(seed).entropy
    repeats = Counter[int]()
    generators = {}
    for request in requests:
        prompt_hash = zlib.crc32(np.array(request.tokens, dtype="<i4").tobytes())
        sequence = np.random.SeedSequence(entropy, spawn_key=(prompt_hash, repeats[prompt_hash]))
        generators[request] = np.random.default_rng(sequence)
        repeats[prompt_hash] += 1
    return generators
