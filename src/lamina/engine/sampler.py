"""From requests' logits to their next tokens, each by its own options and its own random stream."""

import math
import zlib
from collections import Counter

import numpy as np
from torch import Tensor

from lamina import ops
from lamina.backends import Backend
from lamina.engine.options import Options
from lamina.engine.processors import process_scores
from lamina.engine.request import Request
from lamina.errors import UsageError, notice

ALL_BANNED = "every token is banned at this step; loosen the options that ban tokens, or lower min_new_tokens"


class Sampler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._has_noticed_nan = False

    def sample(self, requests: list[Request], logits: list[Tensor]) -> list[int | BaseException]:
        """A token for each request, or the error that is its alone. A sampled token takes exactly one random number."""
        results: dict[int, int | BaseException] = {}
        groups: dict[ops.TokenFilter | None, dict[int, Tensor]] = {}  # The op takes one filter; None is greedy.
        for index, (request, row) in enumerate(zip(requests, logits, strict=True)):
            try:
                scores = process_scores(row.float(), request, request.sequences[0])
            except BaseException as error:  # A user's logits_processor may raise anything.
                results[index] = error
                continue
            group = token_filter(request.call.options) if request.generator else None
            groups.setdefault(group, {})[index] = scores
        for group, rows in groups.items():
            draws = [generator.random() for index in rows if (generator := requests[index].generator)]
            chosen = self._backend.call(ops.sample, list(rows.values()), group or ops.TokenFilter(), draws)
            for index, (token, best_score) in zip(rows, chosen, strict=True):
                results[index] = UsageError(ALL_BANNED) if best_score == -math.inf else token
                if math.isnan(best_score) and not self._has_noticed_nan:
                    self._has_noticed_nan = True
                    notice("the model gave NaN logits, so its output means nothing; check its weights")
        return [results[index] for index in range(len(requests))]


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
