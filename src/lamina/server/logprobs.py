"""Logprobs in the two shapes that OpenAI has for them."""

import codecs
import math
from typing import Any

from lamina.engine.completion import TokenLogprob
from lamina.server.vocabulary import Vocabulary

IMPOSSIBLE = -9999.0  # OpenAI's value for it: JSON has no infinity.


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
        self._unwritten = vocabulary.special_tokens if skips_special_tokens else []
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(self, text: str, tokens: list[int], entries: list[TokenLogprob]) -> dict[str, list[Any]]:
        """Nothing comes before the first token, so it has no logprob."""
        offsets = []
        offset = 0
        for token in tokens:
            offsets.append(offset)
            piece = self._characters(token)
            # The text lacks what the tokenizer has added: a BOS token, or SentencePiece's first space.
            offset += next((len(own) for own in (piece, piece.lstrip(" ")) if text.startswith(own, offset)), 0)
        first = {"tokens": self._vocabulary.token_text(tokens[0]), "token_logprobs": None, "top_logprobs": None}
        columns = {name: [first[name], *column] for name, column in self._columns(entries).items()}
        return columns | {"text_offset": offsets}

    def of_answer(self, entries: list[TokenLogprob]) -> dict[str, list[Any]]:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            piece = self._characters(entry.token_id)
            self._offset += 0 if piece in self._unwritten else len(piece)
        return self._columns(entries) | {"text_offset": offsets}

    def _characters(self, token: int) -> str:
        """Those that this token completes."""
        return self._decoder.decode(self._vocabulary.token_bytes(token))

    def _columns(self, entries: list[TokenLogprob]) -> dict[str, list[Any]]:
        return {
            "tokens": [self._vocabulary.token_text(entry.token_id) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [self._top(entry) for entry in entries],
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """The token itself is always among them. Of two tokens that are written alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (entry.top_logprobs | {entry.token_id: entry.logprob}).items():
            top.setdefault(self._vocabulary.token_text(token), _finite(logprob))
        return top


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else IMPOSSIBLE
