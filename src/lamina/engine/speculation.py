"""Speculative decoding: drafts of the next few tokens, for one step of the model to verify."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from lamina.engine.draft_policy import Confidences, DraftPolicy
from lamina.engine.request import Request
from lamina.engine.scheduler import Chunk
from lamina.utils.sequences import common_prefix_length

WantsAnother = Callable[[Confidences], bool]


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    confidences: list[float | None] = field(default_factory=list)  # for each token


class Drafter(Protocol):
    policy: DraftPolicy

    def propose(self, requests: list[Request], wants_another: WantsAnother) -> list[Draft]:
        """A draft for each. They grow a token at a time, for as long as `wants_another` says so."""

    def release_memory(self) -> None: ...


class Speculation:
    """One drafter's part in one step: it gives its chunks their drafts, and afterwards learns how they fared."""

    def __init__(self, drafter: Drafter, chunks: list[Chunk]) -> None:
        self._policy = drafter.policy
        self._chunks = chunks
        is_adaptive = all(chunk.request.call.options.adaptive_speculation for chunk in chunks)
        started = time.perf_counter()
        requests = [chunk.request for chunk in chunks]
        self._drafts = drafter.propose(requests, self._policy.wants_another if is_adaptive else lambda _: True)
        self._draft_seconds = time.perf_counter() - started
        for chunk, draft in zip(chunks, self._drafts, strict=True):
            chunk.draft = draft.tokens

    def finish(self, step: list[Chunk], step_seconds: float | None) -> None:
        accepted = [common_prefix_length(chunk.draft, chunk.sequence.tokens[chunk.stop :]) for chunk in self._chunks]
        own_seconds = step_seconds if len(step) == len(self._chunks) else None
        self._policy.record([draft.confidences for draft in self._drafts], accepted, self._draft_seconds, own_seconds)


def max_draft_length(request: Request) -> int:
    """The step adds one token after the last draft that it accepts."""
    room = request.max_length - len(request.sequences[0].tokens) - 1
    return min(request.call.cache_shape.max_draft_tokens, room)


class PromptLookup:
    """N-gram speculation: finds a request's last tokens earlier in it, and proposes what followed them there."""

    MAX_CANDIDATES = 8  # the latest places with the same two tokens

    def __init__(self, policy: DraftPolicy) -> None:
        self.policy = policy

    def propose(self, requests: list[Request], wants_another: WantsAnother) -> list[Draft]:
        matches = [self._draft(request) for request in requests]
        drafts = [Draft() for _ in requests]
        for position in range(max(len(match.tokens) for match in matches)):
            if not wants_another([draft.confidences for draft in drafts]):
                break
            for draft, match in zip(drafts, matches, strict=True):
                draft.tokens = match.tokens[: position + 1]
                draft.confidences = match.confidences[: position + 1]
        return drafts

    def release_memory(self) -> None:
        """Each index goes with its request."""

    def _draft(self, request: Request) -> Draft:
        tokens = request.sequences[0].tokens
        max_tokens = request.call.cache_shape.max_draft_tokens
        request.draft_state = request.draft_state or _BigramIndex()
        starts = request.draft_state.continuations(tokens)[-self.MAX_CANDIDATES :]
        if not starts:
            return Draft()
        reversed_tail = tokens[-max_tokens - 1 :][::-1]

        def match_length(start: int) -> int:
            reversed_before = tokens[max(0, start - len(reversed_tail)) : start][::-1]
            return common_prefix_length(reversed_before, reversed_tail)

        matched, start = max((match_length(start), start) for start in starts)
        # Verifying costs compute, so a short match gets a short draft.
        length = min(matched - 1, max_draft_length(request))
        source = tokens[start : start + max_tokens]
        # Where too few tokens follow the match, the text is repeating itself, so the draft repeats them.
        copied = [source[index % len(source)] for index in range(length)]
        return Draft(copied, [1 - 1 / (matched + index) for index in range(length)])  # The longer a match, the surer.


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
