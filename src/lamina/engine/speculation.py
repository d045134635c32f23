"""Speculative decoding: drafts of the next few tokens, for one step of the model to verify."""

from collections.abc import Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from lamina.cache import CacheShape
from lamina.engine.request import Request
from lamina.engine.sampler import argmax
from lamina.engine.scheduler import common_prefix_length
from lamina.engine.step_executor import StepExecutor


class Drafter(Protocol):
    def propose(self, requests: Mapping[int, Request]) -> dict[int, list[int]]:
        """A draft for each slot."""


def _max_draft_length(request: Request, limit: int) -> int:
    """The step adds one token after the last draft that it accepts."""
    return min(limit, request.max_length - len(request.tokens) - 1)


class PromptLookup:
    """N-gram speculation: finds a request's last tokens earlier in it, and proposes what followed them there."""

    MAX_CANDIDATES = 8  # the latest places with the same two tokens

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._indexes: WeakKeyDictionary[Request, _BigramIndex] = WeakKeyDictionary()

    def propose(self, requests: Mapping[int, Request]) -> dict[int, list[int]]:
        return {slot: self._draft(request) for slot, request in requests.items()}

    def _draft(self, request: Request) -> list[int]:
        tokens = request.tokens
        starts = self._indexes.setdefault(request, _BigramIndex()).continuations(tokens)[-self.MAX_CANDIDATES :]
        if not starts:
            return []
        reversed_tail = tokens[-self._max_tokens - 1 :][::-1]

        def match_length(start: int) -> int:
            reversed_before = tokens[max(0, start - len(reversed_tail)) : start][::-1]
            return common_prefix_length(reversed_before, reversed_tail)

        matched, start = max((match_length(start), start) for start in starts)
        # Verifying costs compute, so a short match gets a short draft.
        length = min(matched - 1, _max_draft_length(request, self._max_tokens))
        source = tokens[start : start + self._max_tokens]
        # Where too few tokens follow the match, the text is repeating itself, so the draft repeats them.
        return [source[index % len(source)] for index in range(length)]


class _BigramIndex:
    def __init__(self) -> None:
        self._positions_after: dict[tuple[int, ...], list[int]] = {}
        self._num_indexed = 2

    def continuations(self, tokens: list[int]) -> list[int]:
        """The positions that come after an earlier copy of the last two tokens."""
        for position in range(self._num_indexed, len(tokens)):
            self._positions_after.setdefault(tuple(tokens[position - 2 : position]), []).append(position)
        self._num_indexed = max(self._num_indexed, len(tokens))
        return self._positions_after.get(tuple(tokens[-2:]), [])


class DraftModel:
    """Decodes greedily on a smaller model, in the same slots of a cache of its own."""

    def __init__(self, steps: StepExecutor, target_vocab_size: int) -> None:
        self._steps = steps
        self._shared_vocab = min(target_vocab_size, steps.runner.model.vocab_size)  # Tables may be padded differently.
        self._position_limit = steps.runner.model.position_limit

    def propose(self, requests: Mapping[int, Request]) -> dict[int, list[int]]:
        steps = self._steps
        drafts = {slot: draft for slot, request in requests.items() if (draft := self._start_draft(request))}
        if not drafts:
            return {}
        steps.manager.reserve(steps.cache_shape.union(CacheShape(num_slots=max(drafts) + 1, capacity=0)))
        for slot, draft in drafts.items():
            prefix = min(common_prefix_length(steps.cache.tokens[slot], draft.tokens), len(draft.tokens) - 1)
            steps.cache.truncate(slot, prefix if steps.cache.can_truncate(slot, prefix) else 0)
        # A decode step can catch up on two tokens, as it must after a draft that was accepted whole.
        behind = {slot: own for slot, own in drafts.items() if len(own.tokens) - steps.num_computed_tokens(slot) > 2}
        results = steps.prefill(behind)
        while True:
            for slot, logits in results:
                drafts[slot].tokens.append(argmax(steps.runner.backend, logits[0, : self._shared_vocab]))
            unfinished = {slot: draft for slot, draft in drafts.items() if len(draft.tokens) < draft.max_length}
            if not unfinished:
                return {slot: draft.tokens[len(requests[slot].tokens) :] for slot, draft in drafts.items()}
            results = iter(steps.decode(unfinished, {}).items())

    def _start_draft(self, request: Request) -> Request | None:
        end = len(request.tokens) + _max_draft_length(request, self._steps.cache_shape.max_draft_tokens)
        if self._position_limit:
            end = min(end, self._position_limit)
        if end <= len(request.tokens):
            return None
        tokens = request.tokens[:]
        if max(tokens) >= self._shared_vocab:
            tokens = [token if token < self._shared_vocab else 0 for token in tokens]
        return Request(tokens, request.prompt_length, end)
