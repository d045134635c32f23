"""The loop for greedy decoding and sampling, with or without speculation."""

import time
from collections.abc import Generator

from torch import Tensor

from lamina.errors import notice
from lamina.generate.options import Options
from lamina.generate.sampling import choose, random_streams
from lamina.generate.scheduler import Scheduler
from lamina.generate.sequence import Sequence
from lamina.generate.speculation import Drafter
from lamina.generate.stepper import Stepper
from lamina.generate.text import Text


def extend(sequence: Sequence, token: int, logits: Tensor, options: Options, text: Text) -> None:
    """Adds a token, and says whether it ends the sequence."""
    sequence.tokens.append(token)
    sequence.times.append(time.perf_counter())
    if options.output_logits:
        sequence.logits.append(logits.clone())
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
                self._accept(running[row], logits, [])
            return
        drafts = self._drafter.propose(running) if self._drafter else {}
        for row, logits in stepper.decode(running, drafts).items():
            self._accept(running[row], logits, drafts.get(row, []))
            if drafts.get(row):
                stepper.cache.crop(row, len(running[row].tokens) - 1)

    def _accept(self, sequence: Sequence, logits: Tensor, draft: list[int]) -> None:
        """Chooses tokens exactly as plain decoding would, for as long as they agree with the draft."""
        scores = logits.float().numpy()
        for index, guess in enumerate([*draft, None]):
            token = choose(scores[index], sequence, self._options, self._streams.get(sequence))
            if scores[index, token] != scores[index, token] and not self._saw_nan:
                self._saw_nan = True
                notice("the model gave NaN logits, so its output means nothing; check its weights")
            extend(sequence, token, logits[index], self._options, self._text)
            if sequence.finish_reason or token != guess:
                break
        self._longest = max(self._longest, len(sequence.tokens))
