"""Between text and tokens, with the checks on what users hand in."""

import operator
import re
from collections.abc import Mapping, Set
from typing import Any

from lamina.engine.options import as_lists
from lamina.errors import UsageError, brief
from lamina.utils.sequences import common_prefix_length

MAX_PROMPT_CHARACTERS = 2**24  # A few million tokens, and some seconds of the tokenizer's time.
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's byte fallback


class Tokenizer:
    """Wraps transformers' tokenizer. A model without one still takes token ids."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.wrapped = tokenizer
        self.vocab_size = vocab_size
        self.special_tokens: dict[int, str] = {}  # which `decode` leaves out
        if tokenizer is not None:
            added = tokenizer.added_tokens_decoder
            self.special_tokens = {token: added[token].content for token in added if added[token].special}
            self.special_tokens |= dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
            tokenizer.encode("")  # The first call may change its settings, which no other thread may then be using.

    def require(self, purpose: str) -> Any:
        if self.wrapped is None:
            raise UsageError(f"{purpose} needs a tokenizer, and this model has none; add its files, or use token ids")
        return self.wrapped

    def encode_prompt(self, prompt: Any, what: str) -> list[int]:
        if isinstance(prompt, str) and prompt:
            prompt = self.encode(prompt, what)
        if isinstance(prompt, bytes | bytearray):
            raise UsageError(f"{what} is bytes; decode it to a string")
        if isinstance(prompt, Mapping):
            raise UsageError(f"{what} is a dict, and not a string or a list of token ids; messages go to chat")
        try:
            ids = [] if isinstance(prompt, Set) else [operator.index(token) for token in as_lists(prompt)]
        except TypeError:
            ids = None
        if ids is None or isinstance(prompt, Set):
            hint = "; messages go to chat" if isinstance(prompt, list) and isinstance(prompt[0], Mapping) else ""
            raise UsageError(f"{what} must be a string or a list of integer token ids, not {brief(prompt)}{hint}")
        if not ids:
            raise UsageError(f"{what} is empty; give at least one token")
        self.check_ids(ids, what)
        return ids

    def check_ids(self, ids: Any, what: str) -> None:
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                shown = token if abs(token) < 2**64 else "of over 64 bits"
                raise UsageError(f"{what} has the token id {shown}; this model's run from 0 to {self.vocab_size - 1}")

    def encode(self, text: str, what: str, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self.require("a text prompt")
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise UsageError(
                f"{what} has {len(text):,} characters, over the limit of {MAX_PROMPT_CHARACTERS:,}; cut it"
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(f"{what} is not valid Unicode; check the encoding that it was read with") from None
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: list[int], keep_special: bool = False) -> str:
        if self.wrapped is None:
            return ""
        # Cleaning up spaces would rewrite text that a stream has already sent.
        return self.wrapped.decode(ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)

    def may_be_a_byte(self, token: int) -> bool:
        """A token of byte fallback; or one beyond the tokenizer's last, which does not end a run of those."""
        name = self.wrapped.convert_ids_to_tokens(token)
        return name is None or bool(BYTE_TOKEN.fullmatch(name))

    def completes_stop_string(self, tokens: list[int], stop_strings: tuple[str, ...]) -> bool:
        """Whether the last token holds the end of a stop string."""
        tail = tokens[-(4 * max(map(len, stop_strings)) + 1) :]  # A character is four byte tokens at most.
        before = self.decode(tail[:-1], keep_special=True)
        after = self.decode(tail, keep_special=True)
        unchanged = common_prefix_length(before, after)
        return any(stop in after[max(0, unchanged - len(stop) + 1) :] for stop in stop_strings)
