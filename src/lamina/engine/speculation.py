"""Guesses at the next few tokens, for one step of the model to verify. A wrong guess costs only time."""

from collections.abc import Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from lamina.cache import CacheShape
from lamina.engine.sampling import likeliest
from lamina.engine.scheduler import common_prefix
from lamina.engine.sequence import Sequence
from lamina.engine.stepper import Stepper


class Drafter(Protocol):
    def propose(self, sequences: Mapping[int, Sequence]) -> dict[int, list[int]]: ...


def _room(sequence: Sequence, most: int) -> int:
    """The step adds one token after the last draft that it accepts."""
    return min(most, sequence.max_length - len(sequence.tokens) - 1)


class PromptLookup:
    """Finds the sequence's last tokens earlier in it, and proposes what followed them there."""

    CANDIDATES = 8  # the latest places with the same two tokens

    def __init__(self, most: int) -> None:
        self._most = most
        self._indexes: WeakKeyDictionary[Sequence, _PairIndex] = WeakKeyDictionary()

    def propose(self, sequences: Mapping[int, Sequence]) -> dict[int, list[int]]:
        return {row: self._continuation(sequence) for row, sequence in sequences.items()}

    def _continuation(self, sequence: Sequence) -> list[int]:
        tokens = sequence.tokens
        places = self._indexes.setdefault(sequence, _PairIndex()).followers(tokens)[-self.CANDIDATES :]
        if not places:
            return []
        tail = tokens[-self._most - 1 :][::-1]
        matched, place = max((common_prefix(tokens[max(0, p - len(tail)) : p][::-1], tail), p) for p in places)
        # Verifying costs arithmetic, so risk no more tokens than the match has earned.
        source = tokens[place : place + self._most]
        return [source[index % len(source)] for index in range(min(matched - 1, _room(sequence, self._most)))]


class _PairIndex:
    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], list[int]] = {}
        self._indexed = 2

    def followers(self, tokens: list[int]) -> list[int]:
        """The positions that come after an earlier copy of the last two tokens."""
        for position in range(self._indexed, len(tokens)):
            self._followers.setdefault(tuple(tokens[position - 2 : position]), []).append(position)
        self._indexed = max(self._indexed, len(tokens))
        return self._followers.get(tuple(tokens[-2:]), [])


class DraftModel:
    """Decodes greedily on a smaller model, in the same rows of a cache of its own."""

    def __init__(self, stepper: Stepper, vocab_size: int) -> None:
        self._stepper = stepper
        self._shared_vocab = min(vocab_size, stepper.runner.model.vocab_size)  # Tables may be padded differently.
        self._position_limit = stepper.runner.model.position_limit

    def propose(self, sequences: Mapping[int, Sequence]) -> dict[int, list[int]]:
        stepper = self._stepper
        guesses = {row: guess for row, sequence in sequences.items() if (guess := self._start_guess(sequence))}
        if not guesses:
            return {}
        stepper.pool.reserve(stepper.extent.union(CacheShape(max(guesses) + 1, 0)))
        for row, guess in guesses.items():
            shared = min(common_prefix(stepper.cache.tokens[row], guess.tokens), len(guess.tokens) - 1)
            stepper.cache.crop(row, shared if stepper.cache.can_crop(row, shared) else 0)
        behind = {row: guess for row, guess in guesses.items() if len(guess.tokens) - stepper.held(row) > 2}
        results = stepper.prefill(behind)
        while True:
            for row, logits in results:
                guesses[row].tokens.append(likeliest(logits[0, : self._shared_vocab]))
            unfinished = {row: guess for row, guess in guesses.items() if len(guess.tokens) < guess.max_length}
            if not unfinished:
                return {row: guess.tokens[len(sequences[row].tokens) :] for row, guess in guesses.items()}
            results = iter(stepper.decode(unfinished, {}).items())

    def _start_guess(self, sequence: Sequence) -> Sequence | None:
        end = len(sequence.tokens) + _room(sequence, self._stepper.extent.rollback)
        end = min(end, self._position_limit or end)
        if end <= len(sequence.tokens):
            return None
        tokens = sequence.tokens[:]
        if max(tokens) >= self._shared_vocab:
            tokens = [token if token < self._shared_vocab else 0 for token in tokens]
        return Sequence(tokens, sequence.prompt_length, end)
