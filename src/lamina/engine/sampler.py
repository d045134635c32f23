"""From requests' logits to their next tokens, each by its own options and its own random stream."""

import math
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lamina import ops
from lamina.backends import Backend
from lamina.engine.options import Options
from lamina.engine.processors import process_scores
from lamina.engine.request import Request
from lamina.errors import UsageError, notice

ALL_BANNED = "every token is banned at this step; loosen the options that ban tokens, or lower min_new_tokens"


@dataclass(frozen=True)
class Sampling:
    """Tokens that the device may still be choosing."""

    errors: list[BaseException | None]  # for each request
    chosen: Tensor  # as `ops.sample` gives it, for the requests without an error
    fetch: Callable[[], Tensor]

    @property
    def tokens_on_device(self) -> Tensor | None:
        return None if any(self.errors) else self.chosen[:, 0]


class Sampler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._has_noticed_nan = False

    def start(self, requests: list[Request], logits: list[Tensor]) -> Sampling:
        """It does not wait for the device. A sampled token takes exactly one random number."""
        errors: list[BaseException | None] = []
        rows = []
        draws = []
        for request, row in zip(requests, logits, strict=True):
            try:
                rows.append(process_scores(row.float(), request, request.sequences[0], self._backend))
            except BaseException as error:  # A user's logits_processor may raise anything.
                errors.append(error)
                continue
            errors.append(None)
            generator = request.generator
            draws.append(ops.Draw(token_filter(request.call.options), generator.random()) if generator else None)
        chosen = self._backend.call(ops.sample, rows, draws) if rows else logits[0].new_empty(0, 2)
        return Sampling(errors, chosen, self._backend.fetch(chosen))

    def finish(self, sampling: Sampling) -> list[int | BaseException]:
        """A token for each request, or the error that is its alone."""
        chosen = iter(sampling.fetch().tolist())
        return [error or self._checked(*next(chosen)) for error in sampling.errors]

    def _checked(self, token: float, best_score: float) -> int | BaseException:
        if math.isnan(best_score) and not self._has_noticed_nan:
            self._has_noticed_nan = True
            notice("the model gave NaN logits, so its output means nothing; check its weights")
        return UsageError(ALL_BANNED) if best_score == -math.inf else int(token)


def token_filter(options: Options, min_tokens: int = 1) -> ops.TokenFilter:
    return ops.TokenFilter(options.temperature, options.top_k, options.top_p, options.min_p, min_tokens)


class RandomStreams:
    """A generator for each of a call's requests. It depends on the prompt and not on the batch, yet repeats differ."""

    def __init__(self, seed: int | None) -> None:
        self._entropy = np.random.SeedSequence(seed).entropy
        self._repeats = Counter[int]()

    def generator_for(self, prompt: list[int]) -> np.random.Generator:
        prompt_hash = zlib.crc32(np.array(prompt, dtype="<i4").tobytes())
        sequence = np.random.SeedSequence(self._entropy, spawn_key=(prompt_hash, self._repeats[prompt_hash]))
        self._repeats[prompt_hash] += 1
        return np.random.default_rng(sequence)
