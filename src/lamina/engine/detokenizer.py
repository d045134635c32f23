"""A sequence's new text: whole, or in pieces that join to the whole and never split a character."""

import copy
from functools import partial

from lamina.engine.options import Options
from lamina.engine.tokenizer import Tokenizer
from lamina.utils.sequences import common_prefix_length

REPLACEMENT_CHARACTER = "\ufffd"  # What a character decodes to while some of its bytes are still to come.
MAX_CONTEXT_TOKENS = 32


class Detokenizer:
    """A token's text depends on its neighbours: SentencePiece drops the leading space of the first, for one. So new
    tokens are always decoded after some earlier ones, whose text is then cut off."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], options: Options, is_streamed: bool) -> None:
        """With an empty `prompt`, the text stands by itself, as an answer in a chat does."""
        self.tokenizer = tokenizer
        self._decode = partial(tokenizer.decode, keep_special=not options.skip_special_tokens)
        self._stop = options.stop
        self._is_incremental = is_streamed or bool(options.stop)
        self._tokens = _context(tokenizer, prompt)  # earlier tokens, and then those whose text is not settled
        self._num_earlier = len(self._tokens)
        self._earlier_text = self._decode(self._tokens) if self._tokens else ""
        self._settled = ""
        self._has_stopped = False
        self._num_sent = 0  # characters

    def fork(self) -> "Detokenizer":
        forked = copy.copy(self)
        forked._tokens = self._tokens[:]
        return forked

    def add(self, token: int, is_end: bool) -> bool:
        """Returns whether the text has reached one of `stop`, and has been cut before it."""
        if not (is_end and token in self.tokenizer.special_tokens):
            self._tokens.append(token)
        if not self._is_incremental:
            return False
        unsettled = self._unsettled_text()
        if self._stop and self._cut_at_stop(unsettled, token):
            return True
        if unsettled and _is_boundary(self.tokenizer, token, unsettled):
            self._settled += unsettled
            del self._tokens[: self._num_earlier]
            self._num_earlier = len(self._tokens)
            self._earlier_text = self._decode(self._tokens)
        return False

    def next_piece(self, is_final: bool) -> str:
        """What has settled since the last call, without an end that may yet turn out to begin one of `stop`."""
        piece = (self.whole_text() if is_final else self._settled)[self._num_sent :]
        if not is_final:
            piece = piece[: len(piece) - max((_overlap(piece, stop) for stop in self._stop), default=0)]
        self._num_sent += len(piece)
        return piece

    def whole_text(self) -> str:
        return self._settled if self._has_stopped else self._settled + self._unsettled_text()

    def _unsettled_text(self) -> str:
        text = self._decode(self._tokens)
        if self._earlier_text.endswith(REPLACEMENT_CHARACTER):  # The prompt may have ended inside a character.
            return text[common_prefix_length(self._earlier_text, text) :]
        return text[len(self._earlier_text) :]

    def _cut_at_stop(self, unsettled: str, token: int) -> bool:
        text = self._settled + unsettled
        starts = [text.find(stop, max(0, len(self._settled) - len(stop) + 1)) for stop in self._stop]
        found = [start for start in starts if start >= 0]
        if self.tokenizer.special_tokens.get(token) in self._stop:  # It has no text to find.
            found.append(len(text))
        if found:
            self._settled = text[: min(found)]
            self._has_stopped = True
        return self._has_stopped


def _is_boundary(tokenizer: Tokenizer, token: int, text: str) -> bool:
    """Whether no later token can change the text, which ends with this token.

    With byte fallback, one bad byte turns its whole run of byte tokens into replacement characters.
    """
    if text.endswith(REPLACEMENT_CHARACTER):
        return False
    return token not in tokenizer.special_tokens and not tokenizer.may_be_a_byte(token)


def _context(tokenizer: Tokenizer, prompt: list[int]) -> list[int]:
    """The prompt's end, from the last token that is some whole characters by itself."""
    tail = prompt[-MAX_CONTEXT_TOKENS:]
    for start in reversed(range(len(tail))):
        text = tokenizer.decode([tail[start]])
        if text and REPLACEMENT_CHARACTER not in text and _is_boundary(tokenizer, tail[start], text):
            return tail[start:]
    return prompt[:]


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of the text that `stop` begins with."""
    tail = text[-len(stop) :]
    start = tail.find(stop[0])
    while start >= 0 and not stop.startswith(tail[start:]):
        start = tail.find(stop[0], start + 1)
    return len(tail) - start if start >= 0 else 0
