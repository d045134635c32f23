"""Logprobs in the two shapes that OpenAI has for them."""

import codecs
import math
from typing import Any

from lamina.engine.completion import TokenLogprob
from lamina.server.vocabulary import Vocabulary

IMPOSSIBLE = -9999.0  # OpenAI's value for it: JSON has no infinity.
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
MAX_DROPPED_CHARACTERS = 16


def chat_logprobs(vocabulary: Vocabulary, entries: list[TokenLogprob]) -> dict[str, Any]:
    def described(token: int, logprob: float) -> dict[str, Any]:
        data = list(vocabulary.token_bytes(token))
        return {"token": vocabulary.token_text(token), "logprob": _finite(logprob), "bytes": data}

    content = []
    for entry in entries:
        top = [described(token, logprob) for token, logprob in entry.top_logprobs.items()]
        content.append(described(entry.token_id, entry.logprob) | {"top_logprobs": top})
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Those of one choice. An offset counts the characters before a token, from the start of the prompt."""

    def __init__(self, vocabulary: Vocabulary, offset: int, skips_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._offset = offset
        self._skipped_tokens = vocabulary.special_tokens if skips_special_tokens else []
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[Any, ...]] = []

    def add_prompt(self, text: str, tokens: list[int], entries: list[TokenLogprob]) -> None:
        """Nothing comes before the first token, so it has no logprob."""
        end = 0
        for token, entry in zip(tokens, [None, *entries], strict=True):
            start, end = _span(text, self._characters(token), end)
            self._add(token, entry, start)

    def add_answer(self, entries: list[TokenLogprob]) -> None:
        for entry in entries:
            self._add(entry.token_id, entry, self._offset)
            piece = self._characters(entry.token_id)
            self._offset += 0 if piece in self._skipped_tokens else len(piece)

    def take(self) -> dict[str, list[Any]]:
        """What has been added since the last call."""
        columns = {name: [row[index] for row in self._rows] for index, name in enumerate(COLUMNS)}
        self._rows = []
        return columns

    def _add(self, token: int, entry: TokenLogprob | None, offset: int) -> None:
        scores = (_finite(entry.logprob), self._top(entry)) if entry else (None, None)
        self._rows.append((self._vocabulary.token_text(token), *scores, offset))

    def _characters(self, token: int) -> str:
        """Those that this token completes."""
        return self._decoder.decode(self._vocabulary.token_bytes(token))

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """The token itself is always among them. Of two tokens that are written alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (entry.top_logprobs | {entry.token_id: entry.logprob}).items():
            top.setdefault(self._vocabulary.token_text(token), _finite(logprob))
        return top


def _span(text: str, piece: str, offset: int) -> tuple[int, int]:
    """A tokenizer may add to the text, as a BOS token or SentencePiece's first space, and may drop or change some."""
    for own in (piece, piece.lstrip(" ")):
        if text.startswith(own, offset):
            return offset, offset + len(own)
    start = text.find(piece, offset, offset + MAX_DROPPED_CHARACTERS + len(piece))
    return (start, start + len(piece)) if start >= 0 else (offset, offset)


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE
