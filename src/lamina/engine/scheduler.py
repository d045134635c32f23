"""Which tokens the next step computes: one for each sequence that is decoding, and then chunks of prompts."""

from collections import Counter
from dataclasses import dataclass, field

from lamina.engine.admission import Admission
from lamina.engine.budget import PrefillBudget
from lamina.engine.request import Call, Request, Sequence
from lamina.utils.numbers import ceil_div

ALONE_CHUNK_TOKENS = 128


@dataclass
class Chunk:
    """A sequence's part in a step: its tokens from `num_computed_tokens` up to `stop`, and then a draft."""

    request: Request
    sequence: Sequence
    stop: int
    draft: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, admission: Admission, budget: PrefillBudget) -> None:
        self._admission = admission
        self._budget = budget
        self._num_steps = 1

    def schedule(self) -> list[Chunk]:
        """Empty if every running request is paused."""
        running = self._admission.running
        for request in running:
            request.last_step = request.last_step or self._num_steps
        requests: list[Request] = []
        while not requests:  # Making room may preempt all that were chosen.
            active = [request for request in running if not request.is_paused]
            if not active:
                return []
            requests = _step_mates(active)
            for request in requests:
                if request in running:
                    self._admission.make_room(request)
            requests = [request for request in requests if request in running]
        self._num_steps += 1
        chunks = [_chunk_alone(requests[0])] if requests[0].call.runs_alone else self._share_step(requests, active)
        for request in requests:  # Even those that the budget has left out have had their turn.
            request.last_step = self._num_steps
        for chunk in chunks:
            chunk.request.has_run = True
        return chunks

    def _share_step(self, requests: list[Request], active: list[Request]) -> list[Chunk]:
        decodes = []
        prompts: dict[Call, list[Chunk]] = {}
        for request in requests:
            for sequence in request.sequences:
                chunk = Chunk(request, sequence, len(sequence.tokens))
                if request.is_decoding(sequence):
                    decodes.append(chunk)
                elif sequence.num_pending_tokens:  # A beam has none while it waits for the others.
                    prompts.setdefault(request.call, []).append(chunk)
        if not prompts:
            return decodes
        decodes = [chunk for chunk in decodes if not (chunk.request.call.is_lockstep and chunk.request.call in prompts)]
        is_watched = any(request.call.is_streamed and request.is_decoding(request.sequences[0]) for request in active)
        budget = self._budget.tokens(len(decodes), is_watched, len(prompts))
        # Every other step takes the oldest call first, so that none starves. The rest take the shortest, so that a
        # short prompt does not wait for a long one.
        by_call = list(prompts.values())
        if self._num_steps % 2 == 0:
            by_call.sort(key=lambda chunks: sum(chunk.sequence.num_pending_tokens for chunk in chunks))
        return decodes + _fill_budget([chunk for chunks in by_call for chunk in chunks], budget)


def _step_mates(active: list[Request]) -> list[Request]:
    """The request that has waited longest for a step, and those that can share it."""
    first = min(active, key=lambda request: request.last_step)
    call = first.call
    if call.runs_alone:
        return [first]

    def can_share(other: Call) -> bool:
        return other.step_options == call.step_options and not (other.runs_alone or other.is_suspect or call.is_suspect)

    return [request for request in active if request.call is call or can_share(request.call)]


def _fill_budget(prompts: list[Chunk], budget: int) -> list[Chunk]:
    """Cuts the first prompts down to the budget."""
    chunks: list[Chunk] = []
    num_taken = Counter[Call]()
    for chunk in prompts:
        request = chunk.request
        call = request.call
        options = call.options
        sub_batch = ceil_div(min(call.num_requests, call.cache_shape.num_slots), options.attn_batch_split)
        if options.attn_batch_split > 1 and num_taken[call] == sub_batch:
            continue
        start = chunk.sequence.num_computed_tokens
        checkpoints = (length for length in request.checkpoints if length > start)
        chunk.stop = min(chunk.stop, start + (options.prefill_chunk_size or budget), *checkpoints)
        if chunks and chunk.stop - start > budget:  # A chunk of a given size is never split.
            break
        chunks.append(chunk)
        num_taken[call] += 1
        budget -= chunk.stop - start
        if budget <= 0:
            break
    return chunks


def _chunk_alone(request: Request) -> Chunk:
    """The prompt in fixed chunks and then one token at a time, after a preemption too."""
    sequence = next(sequence for sequence in request.sequences if sequence.num_pending_tokens)
    start = sequence.num_computed_tokens
    stop = min(start + ALONE_CHUNK_TOKENS, request.prompt_length) if start < request.prompt_length else start + 1
    return Chunk(request, sequence, stop)
