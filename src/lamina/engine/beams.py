"""Beam search, with transformers' scoring and stopping rules."""

from collections import deque
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lamina import ops
from lamina.backends import host_backend
from lamina.engine.loop import append_token
from lamina.engine.options import Options
from lamina.engine.request import Request
from lamina.engine.sampler import apply_penalties, random_generators, token_filter
from lamina.engine.step_executor import StepExecutor
from lamina.engine.tokenizer import Tokenizer
from lamina.errors import UsageError


class _Beam(NamedTuple):
    score: float
    request: Request
    parent_slot: int


class _Search:
    """The beams of one prompt, in `num_beams` slots of the cache. Scoring is on the host."""

    def __init__(
        self,
        prompt: Request,
        slots: list[int],
        options: Options,
        tokenizer: Tokenizer,
        generator: np.random.Generator | None,
    ) -> None:
        self.prompt = prompt
        self.slots = slots
        self.beams = {slots[0]: _Beam(0.0, prompt, slots[0])}  # by slot; empty when the search is over
        self._options = options
        self._tokenizer = tokenizer
        self._generator = generator
        self._finished: list[_Beam] = []  # best first
        self._candidates_per_beam = 1 + max(1, len(options.eos_token_id))  # Enough that some are not end tokens.

    def advance(self, logits: dict[int, Tensor]) -> dict[int, int]:
        """Takes a step's logits, and returns for each slot that goes on, the slot of its parent."""
        options = self._options
        alive = []
        for rank, (score, parent, token) in enumerate(self._candidates(logits)):
            child = self.beams[parent].request.fork()
            append_token(child, token, logits[parent][0], options, self._tokenizer)
            if not child.finish_reason:
                alive.append(_Beam(score, child, parent))
            elif rank < options.num_beams:
                self._finished.append(_Beam(score / child.num_generated**options.length_penalty, child, parent))
        self._finished = self._best(self._finished)
        alive = self._best(alive)
        if alive and not self._can_improve(alive[0]):
            alive = []

        # A parent's first child stays in its slot, so only forks are copied.
        parents = {beam.parent_slot for beam in alive}
        vacant = (slot for slot in self.slots if slot not in parents)
        self.beams = {}
        for beam in alive:
            slot = next(vacant) if beam.parent_slot in self.beams else beam.parent_slot
            self.beams[slot] = beam
        return {slot: beam.parent_slot for slot, beam in self.beams.items()}

    def results(self) -> list[Request]:
        wanted = self._options.num_return_sequences
        if len(self._finished) < wanted:
            raise UsageError(f"only {len(self._finished)} sequences are possible here; lower num_return_sequences")
        return [beam.request for beam in self._finished[:wanted]]

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        return sorted(beams, key=lambda beam: -beam.score)[: self._options.num_beams]

    def _candidates(self, logits: dict[int, Tensor]) -> list[tuple[float, int, int]]:
        """The best (score, slot, token), or sampled ones in the order drawn."""
        count = self._candidates_per_beam * self._options.num_beams
        found = []
        for slot, beam in self.beams.items():
            tokens, log_probs = self._allowed_tokens(logits[slot][0], beam.request)
            scores = log_probs + np.float32(beam.score)
            # Adding Gumbel noise and sorting is sampling without replacement.
            keys = scores + self._generator.gumbel(size=len(tokens)) if self._generator else scores
            top = np.argpartition(-keys, count)[:count] if len(keys) > count else range(len(keys))
            found += [(-keys[index], slot, int(tokens[index]), float(scores[index])) for index in top]
        return [(score, slot, token) for _, slot, token, score in sorted(found)[:count]]

    def _allowed_tokens(self, logits: Tensor, request: Request) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the bans and filters leave, with their log probabilities."""
        options = self._options
        [penalized] = apply_penalties([logits.float().log_softmax(-1).cpu()], [request], options)
        log_probs = penalized.numpy()
        tokens = np.flatnonzero(log_probs > -np.inf)
        if not (self._generator and len(tokens)):
            return tokens, log_probs[tokens]
        kept = token_filter(options, min_tokens=self._candidates_per_beam)
        tokens = np.flatnonzero(host_backend(1).call(ops.sampling_weights, penalized[None], kept).numpy())
        return tokens, log_probs[tokens] / options.temperature

    def _can_improve(self, best: _Beam) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        length = best.request.num_generated
        if options.early_stopping == "never" and options.length_penalty > 0:  # The longest would score best.
            length = best.request.max_length - best.request.prompt_length
        return best.score / length**options.length_penalty > self._finished[-1].score


def beam_search(steps: StepExecutor, prompts: list[Request], num_slots: int, tokenizer: Tokenizer) -> list[Request]:
    """Each prompt's best sequences, in order. A finished search hands its slots to the next prompt at once."""
    options = steps.options
    num_beams = options.num_beams
    generators = random_generators(prompts, options.seed) if options.do_sample else {}
    free = deque(list(range(first, first + num_beams)) for first in range(0, num_slots - num_beams + 1, num_beams))
    waiting = deque(prompts)
    searches: list[_Search] = []
    results: dict[Request, list[Request]] = {}
    steps.manager.owners.clear()
    while len(results) < len(prompts):
        started = []
        while free and waiting:
            prompt = waiting.popleft()
            started.append(_Search(prompt, free.popleft(), options, tokenizer, generators.get(prompt)))
        searches += started
        stepping = started or searches
        requests = {slot: beam.request for search in stepping for slot, beam in search.beams.items()}
        steps.reserve(max(len(request.tokens) for request in requests.values()))
        if started:
            for slot, prompt in requests.items():
                steps.cache.truncate(slot, steps.reusable_prefix(slot, prompt))
        if started or any(steps.needs_prefill(slot, request) for slot, request in requests.items()):
            logits = {slot: last.clone() for slot, last in steps.prefill(requests)}
        else:
            logits = steps.decode(requests, {})
        for search in stepping:
            steps.cache.reorder(search.advance(logits))
            if not search.beams:
                results[search.prompt] = search.results()
                free.append(search.slots)
        searches = [search for search in searches if search.beams]
    return [request for prompt in prompts for request in results[prompt]]
