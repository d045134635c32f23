"""Beam search, with transformers' scoring and stopping rules."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lamina import ops
from lamina.backends import host_backend
from lamina.engine.options import Options
from lamina.engine.outputs import append_token
from lamina.engine.processors import process_scores
from lamina.engine.request import Request, Sequence
from lamina.engine.sampler import token_filter
from lamina.errors import UsageError
from lamina.utils.memory import HOST

# Not far beyond these, scores overflow.
MAX_EXPONENT = 600
MAX_TEMPERATURE = 1e30


class _Beam(NamedTuple):
    score: float
    sequence: Sequence


class BeamSearch:
    """The scores of one request's beams, on the host. The beams need not all run in the same step."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._host = host_backend(1)
        self._scores = [0.0]  # of the request's sequences
        self._logits: dict[Sequence, Tensor] = {}
        self._finished: list[_Beam] = []  # best first
        self._candidates_per_beam = 1 + max(1, len(options.eos_token_id))  # Enough that some are not end tokens.

    def take_logits(self, sequence: Sequence, logits: Tensor) -> None:
        self._logits[sequence] = logits.to(HOST, copy=True)

    def advance(self, request: Request) -> list[Sequence]:
        """Once every beam has its logits. Returns the forks that go on, or none when the search is over."""
        options = self._options
        alive = []
        for rank, (score, parent, token) in enumerate(self._candidates(request)):
            child = parent.fork()
            append_token(request, child, token, self._logits[parent])
            if not child.finish_reason:
                alive.append(_Beam(score, child))
            elif rank < options.num_beams:
                self._finished.append(_Beam(self._normalized(score, len(child.tokens), request), child))
        self._logits.clear()
        self._finished = self._best(self._finished)
        alive = self._best(alive)
        if alive and not self._can_improve(alive[0], request):
            alive = []
        self._scores = [beam.score for beam in alive]
        return [beam.sequence for beam in alive]

    def results(self) -> list[Sequence]:
        wanted = self._options.num_return_sequences
        if len(self._finished) < wanted:
            raise UsageError(f"only {len(self._finished)} sequences are possible here; lower num_return_sequences")
        return [beam.sequence for beam in self._finished[:wanted]]

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        return sorted(beams, key=lambda beam: -beam.score)[: self._options.num_beams]

    def _normalized(self, score: float, length: int, request: Request) -> float:
        exponent = self._options.length_penalty * math.log(length - request.prompt_length)
        return score / math.exp(min(max(exponent, -MAX_EXPONENT), MAX_EXPONENT))

    def _candidates(self, request: Request) -> list[tuple[float, Sequence, int]]:
        """The best (score, parent, token), or sampled ones in the order drawn."""
        count = self._candidates_per_beam * self._options.num_beams
        generator = request.generator
        found = []
        for number, (sequence, beam_score) in enumerate(zip(request.sequences, self._scores, strict=True)):
            tokens, log_probs = self._allowed_tokens(request, sequence)
            scores = log_probs + np.float32(beam_score)
            # Adding Gumbel noise and sorting is sampling without replacement.
            keys = scores + generator.gumbel(size=len(tokens)) if generator else scores
            top = np.argpartition(-keys, count)[:count] if len(keys) > count else range(len(keys))
            found += [(-keys[index], number, int(tokens[index]), float(scores[index])) for index in top]
        return [(score, request.sequences[number], token) for _, number, token, score in sorted(found)[:count]]

    def _allowed_tokens(self, request: Request, sequence: Sequence) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the bans and filters leave, with their log probabilities."""
        options = self._options
        processed = process_scores(self._logits[sequence].float().log_softmax(-1), request, sequence, self._host)
        log_probs = processed.numpy()
        tokens = np.flatnonzero(log_probs > -np.inf)
        if not (request.generator and len(tokens)):
            return tokens, log_probs[tokens]
        kept = token_filter(options, min_tokens=self._candidates_per_beam)
        tokens = np.flatnonzero(self._host.call(ops.sampling_weights, processed[None], kept).numpy())
        return tokens, log_probs[tokens] / min(max(options.temperature, 1 / MAX_TEMPERATURE), MAX_TEMPERATURE)

    def _can_improve(self, best: _Beam, request: Request) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        length = len(best.sequence.tokens)
        if options.early_stopping == "never" and options.length_penalty > 0:  # The longest would score best.
            length = request.max_length
        return self._normalized(best.score, length, request) > self._finished[-1].score
