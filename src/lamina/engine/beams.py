"""Beam search, with transformers' scoring and stopping rules."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from lamina.engine.decoding import extend
from lamina.engine.options import Options
from lamina.engine.sampling import candidates, penalised, random_streams
from lamina.engine.sequence import Sequence
from lamina.engine.stepper import Stepper
from lamina.engine.text import Text
from lamina.errors import UsageError


class _Search:
    """The beams of one prompt, in `num_beams` rows of the cache."""

    def __init__(
        self, prompt: Sequence, rows: list[int], options: Options, text: Text, stream: np.random.Generator | None
    ) -> None:
        self.prompt, self.rows, self._options, self._text, self._stream = prompt, rows, options, text, stream
        self.beams = {rows[0]: prompt}  # Empty when the search is over.
        self._scores = {rows[0]: 0.0}
        self._finished: list[tuple[float, Sequence]] = []
        self._spare = 1 + max(1, len(options.eos_token_id))  # Enough continuations that some are no end token.

    def advance(self, logits: dict[int, Tensor]) -> dict[int, int]:
        """Takes a step's logits, and returns for each row that goes on, the row of its parent."""
        options, width = self._options, self._options.num_beams
        alive = []
        for rank, (score, parent, token) in enumerate(self._continuations(logits)):
            child = self.beams[parent].copy()
            extend(child, token, logits[parent][0], options, self._text)
            if not child.finish_reason:
                alive.append((score, parent, child))
            elif rank < width:
                self._finished.append((score / child.generated**options.length_penalty, child))
        self._finished = sorted(self._finished, key=lambda entry: -entry[0])[:width]
        alive = sorted(alive, key=lambda entry: -entry[0])[:width]
        if alive and not self._can_improve(alive[0][0], alive[0][2]):
            alive = []

        # A parent's first child stays in its row, so only forks are copied.
        parents = {parent for _, parent, _ in alive}
        vacant = (row for row in self.rows if row not in parents)
        self.beams, self._scores, sources = {}, {}, {}
        for score, parent, child in alive:
            row = next(vacant) if parent in sources else parent
            self.beams[row], self._scores[row], sources[row] = child, score, parent
        return sources

    def best(self) -> list[Sequence]:
        wanted = self._options.num_return_sequences
        if len(self._finished) < wanted:
            raise UsageError(f"only {len(self._finished)} sequences are possible here; lower num_return_sequences")
        return [sequence for _, sequence in self._finished[:wanted]]

    def _continuations(self, logits: dict[int, Tensor]) -> list[tuple[float, int, int]]:
        """The best (score, row, token), or sampled ones in the order drawn."""
        options, count = self._options, self._spare * self._options.num_beams
        found = []
        for row, beam in self.beams.items():
            scores = penalised(logits[row][0].float().log_softmax(-1).cpu().numpy(), beam, options)
            tokens = np.flatnonzero(scores > -np.inf)
            if self._stream and len(tokens):
                tokens, _ = candidates(scores, options, at_least=self._spare)
                scores = scores / options.temperature
            totals = scores[tokens] + np.float32(self._scores[row])
            # Adding Gumbel noise and sorting is sampling without replacement.
            keys = totals + self._stream.gumbel(size=len(tokens)) if self._stream else totals
            top = np.argpartition(-keys, count)[:count] if len(keys) > count else range(len(keys))
            found += [(-keys[index], row, int(tokens[index]), float(totals[index])) for index in top]
        return [(total, row, token) for _, row, token, total in sorted(found)[:count]]

    def _can_improve(self, score: float, beam: Sequence) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        longest_helps = options.early_stopping == "never" and options.length_penalty > 0
        length = beam.max_length - beam.prompt_length if longest_helps else beam.generated
        return score / length**options.length_penalty > self._finished[-1][0]


def beam_search(stepper: Stepper, prompts: list[Sequence], rows: int, text: Text) -> list[Sequence]:
    """Each prompt's best sequences, in order. A finished search hands its rows to the next prompt at once."""
    options, width = stepper.options, stepper.options.num_beams
    streams = random_streams(prompts, options.seed) if options.do_sample else {}
    free = [list(range(first, first + width)) for first in range(0, rows - width + 1, width)]
    waiting: Iterator[Sequence] = iter(prompts)
    searches: list[_Search] = []
    results: dict[Sequence, list[Sequence]] = {}
    stepper.pool.owners.clear()
    while len(results) < len(prompts):
        # zip stops on `free` before it takes a prompt that would have no rows.
        started = [_Search(p, own, options, text, streams.get(p)) for own, p in zip(free, waiting, strict=False)]
        free, searches = free[len(started) :], searches + started
        stepping = started or searches
        beams = {row: beam for search in stepping for row, beam in search.beams.items()}
        stepper.reserve(max(len(beam.tokens) for beam in beams.values()))
        if started:
            for row, prompt in beams.items():
                stepper.cache.crop(row, stepper.reusable(row, prompt))
        if started or any(stepper.held(row) < len(beam.tokens) - 1 for row, beam in beams.items()):
            logits = {row: last.clone() for row, last in stepper.prefill(beams)}
        else:
            logits = stepper.decode(beams, {})
        for search in stepping:
            stepper.cache.reorder(search.advance(logits))
            if not search.beams:
                results[search.prompt] = search.best()
                free.append(search.rows)
        searches = [search for search in searches if search.beams]
    return [sequence for prompt in prompts for sequence in results[prompt]]
