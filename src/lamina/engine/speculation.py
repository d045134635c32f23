"""Speculative decoding: drafts of the next few tokens, for one step of the model to verify."""

from typing import Protocol

from lamina.engine.request import Request
from lamina.utils.sequences import common_prefix_length


class Drafter(Protocol):
    def propose(self, requests: list[Request]) -> list[list[int]]:
        """A draft for each."""

    def release_memory(self) -> None: ...


def max_draft_length(request: Request) -> int:
    """The step adds one token after the last draft that it accepts."""
    room = request.max_length - len(request.sequences[0].tokens) - 1
    return min(request.call.cache_shape.max_draft_tokens, room)


class PromptLookup:
    """N-gram speculation: finds a request's last tokens earlier in it, and proposes what followed them there."""

    MAX_CANDIDATES = 8  # the latest places with the same two tokens

    def propose(self, requests: list[Request]) -> list[list[int]]:
        return [self._draft(request) for request in requests]

    def release_memory(self) -> None:
        """Each index goes with its request."""

    def _draft(self, request: Request) -> list[int]:
        tokens = request.sequences[0].tokens
        max_tokens = request.call.cache_shape.max_draft_tokens
        request.draft_state = request.draft_state or _BigramIndex()
        starts = request.draft_state.continuations(tokens)[-self.MAX_CANDIDATES :]
        if not starts:
            return []
        reversed_tail = tokens[-max_tokens - 1 :][::-1]

        def match_length(start: int) -> int:
            reversed_before = tokens[max(0, start - len(reversed_tail)) : start][::-1]
            return common_prefix_length(reversed_before, reversed_tail)

        matched, start = max((match_length(start), start) for start in starts)
        # Verifying costs compute, so a short match gets a short draft.
        length = min(matched - 1, max_draft_length(request))
        source = tokens[start : start + max_tokens]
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
