"""The loop for greedy decoding and sampling, with or without speculation."""

import math
import time
from collections.abc import Generator
from itertools import zip_longest

import torch
from torch import Tensor

from lamina.engine.card_sampling import choose_on_card
from lamina.engine.options import Options
from lamina.engine.sampling import choose, random_streams
from lamina.engine.scheduler import Scheduler
from lamina.engine.sequence import Sequence
from lamina.engine.speculation import Drafter
from lamina.engine.stepper import Stepper
from lamina.engine.text import Text
from lamina.errors import UsageError, notice
from lamina.utils.devices import CPU


def extend(sequence: Sequence, token: int, logits: Tensor, options: Options, text: Text) -> None:
    """Adds a token, and says whether it ends the sequence."""
    sequence.tokens.append(token)
    sequence.times.append(time.perf_counter())
    if options.output_logits:
        sequence.logits.append(logits.to(CPU, copy=True))
    is_end_token = token in options.eos_token_id and not options.ignore_eos
    if is_end_token or (options.stop_strings and text.completes(sequence.tokens, options.stop_strings)):
        sequence.finish_reason = "stop"
    elif len(sequence.tokens) == sequence.max_length:
        sequence.finish_reason = "length"


class Decoding:
    def __init__(
        self, stepper: Stepper, sequences: list[Sequence], width: int, text: Text, drafter: Drafter | None
    ) -> None:
        self._stepper, self._options, self._text, self._drafter = stepper, stepper.options, text, drafter
        self._scheduler = Scheduler(sequences, width, stepper.pool.owners)
        self._streams = random_streams(sequences, self._options.seed) if self._options.do_sample else {}
        self._longest = max(len(sequence.tokens) for sequence in sequences)
        self._saw_nan = False

    def steps(self) -> Generator[None, None, None]:
        """Runs to the end, pausing whenever there are new tokens. Another call may use the cache meanwhile."""
        scheduler = self._scheduler
        try:
            while not scheduler.done:
                self._step()
                for row in [row for row, sequence in scheduler.running.items() if sequence.finish_reason]:
                    scheduler.release(row)
                yield
        finally:
            for row in list(scheduler.running):
                scheduler.release(row)

    def _step(self) -> None:
        stepper, running = self._stepper, self._scheduler.running
        stepper.reserve(self._longest + self._options.draft_tokens)
        admitted = self._scheduler.admit(stepper.cache.extent.rows, stepper)
        for row, kept in admitted.items():
            stepper.cache.crop(row, kept)
        behind = {
            row: sequence
            for row, sequence in running.items()
            if row in admitted or stepper.held(row) < len(sequence.tokens) - 1
        }
        if behind:
            for row, logits in stepper.prefill(behind):
                self._accept({row: logits}, {})
            return
        drafts = self._drafter.propose(running) if self._drafter else {}
        self._accept(stepper.decode(running, drafts), drafts)
        for row in (row for row, draft in drafts.items() if draft):
            stepper.cache.crop(row, len(running[row].tokens) - 1)

    def _accept(self, logits: dict[int, Tensor], drafts: dict[int, list[int]]) -> None:
        """Chooses tokens exactly as plain decoding would, for as long as they agree with a row's draft."""
        running, rows, index = self._scheduler.running, list(logits), 0
        while rows:
            sequences, scores = [running[row] for row in rows], [logits[row][index] for row in rows]
            for sequence, own, token in zip(sequences, scores, self._choose(sequences, scores), strict=True):
                extend(sequence, token, own, self._options, self._text)
                self._longest = max(self._longest, len(sequence.tokens))
            guessed = (row for row in rows if drafts.get(row, [])[index : index + 1] == running[row].tokens[-1:])
            rows, index = [row for row in guessed if not running[row].finish_reason], index + 1

    def _choose(self, sequences: list[Sequence], logits: list[Tensor]) -> list[int]:
        """Each sampled token takes exactly one random number."""
        options, draws = self._options, [self._streams[s].random() for s in sequences if self._streams]
        if logits[0].is_cpu:
            rows = zip_longest(logits, sequences, draws)
            chosen = [choose(own.float().numpy(), sequence, options, draw) for own, sequence, draw in rows]
        else:
            chosen = choose_on_card(torch.stack(logits), sequences, options, draws)
        for _, best in chosen:
            if best == -math.inf:
                raise UsageError("every token is banned at this step; shorten bad_words_ids or lower min_new_tokens")
            if math.isnan(best) and not self._saw_nan:
                self._saw_nan = True
                notice("the model gave NaN logits, so its output means nothing; check its weights")
        return [token for token, _ in chosen]
