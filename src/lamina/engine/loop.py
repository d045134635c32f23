"""The loop for greedy decoding and sampling, with or without speculation."""

import time
from collections.abc import Generator

from torch import Tensor

from lamina.engine.options import Options
from lamina.engine.request import Request
from lamina.engine.sampler import Sampler
from lamina.engine.scheduler import Scheduler
from lamina.engine.speculation import Drafter
from lamina.engine.step_executor import StepExecutor
from lamina.engine.tokenizer import Tokenizer
from lamina.utils.memory import HOST


def append_token(request: Request, token: int, logits: Tensor, options: Options, tokenizer: Tokenizer) -> None:
    """Also sets the request's finish reason, if the token ends it."""
    request.tokens.append(token)
    request.token_times.append(time.perf_counter())
    if options.output_logits:
        request.logits.append(logits.to(HOST, copy=True))
    is_end_token = token in options.eos_token_id and not options.ignore_eos
    if is_end_token or (options.stop_strings and tokenizer.completes_stop_string(request.tokens, options.stop_strings)):
        request.finish_reason = "stop"
    elif len(request.tokens) == request.max_length:
        request.finish_reason = "length"


class GenerationLoop:
    def __init__(
        self,
        steps: StepExecutor,
        requests: list[Request],
        max_running: int,
        tokenizer: Tokenizer,
        drafter: Drafter | None,
    ) -> None:
        self._steps = steps
        self._options = steps.options
        self._tokenizer = tokenizer
        self._drafter = drafter
        self._scheduler = Scheduler(requests, max_running, steps.manager.owners)
        self._sampler = Sampler(steps.runner.backend, steps.options, requests)
        self._longest = max(len(request.tokens) for request in requests)

    def run(self) -> Generator[None, None, None]:
        """Runs to the end, pausing whenever there are new tokens. Another call may use the cache meanwhile."""
        scheduler = self._scheduler
        try:
            while not scheduler.is_done:
                self._step()
                for slot in [slot for slot, request in scheduler.running.items() if request.finish_reason]:
                    scheduler.release(slot)
                yield
        finally:
            for slot in list(scheduler.running):
                scheduler.release(slot)

    def _step(self) -> None:
        steps = self._steps
        running = self._scheduler.running
        steps.reserve(self._longest + self._options.num_draft_tokens)
        admitted = self._scheduler.admit(steps.cache.shape.num_slots, steps)
        for slot, prefix_length in admitted.items():
            steps.cache.truncate(slot, prefix_length)
        # A running request needs prefill again if the cache was replaced under it.
        to_prefill = {
            slot: request for slot, request in running.items() if slot in admitted or steps.needs_prefill(slot, request)
        }
        if to_prefill:
            for slot, logits in steps.prefill(to_prefill):
                self._sample_and_verify({slot: logits}, {})
            return
        drafts = self._drafter.propose(running) if self._drafter else {}
        self._sample_and_verify(steps.decode(running, drafts), drafts)
        for slot, draft in drafts.items():
            if draft:  # Drops the drafts that were rejected.
                steps.cache.truncate(slot, len(running[slot].tokens) - 1)

    def _sample_and_verify(self, logits: dict[int, Tensor], drafts: dict[int, list[int]]) -> None:
        """Chooses tokens exactly as plain decoding would, for as long as they agree with a slot's draft."""
        running = self._scheduler.running
        slots = list(logits)
        index = 0
        while slots:
            requests = [running[slot] for slot in slots]
            rows = [logits[slot][index] for slot in slots]
            tokens = self._sampler.sample(requests, rows)
            accepted = []
            for slot, request, row, token in zip(slots, requests, rows, tokens, strict=True):
                append_token(request, token, row, self._options, self._tokenizer)
                self._longest = max(self._longest, len(request.tokens))
                draft = drafts.get(slot, [])
                if index < len(draft) and draft[index] == token and not request.finish_reason:
                    accepted.append(slot)
            slots = accepted
            index += 1
