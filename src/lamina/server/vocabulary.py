"""Single tokens as text and as bytes, for logprobs."""

from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from lamina.engine.tokenizer import BYTE_TOKEN

BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}  # byte-level BPE's alphabet


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        """Without a tokenizer, tokens have no bytes, and go by their ids."""
        self._tokenizer = tokenizer
        self.token_bytes = cache(self._token_bytes)
        self.special_tokens: list[str] = []
        if tokenizer is not None:
            added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
            self.special_tokens = list({*added, *tokenizer.all_special_tokens})
            # SentencePiece drops the leading space of a text's first token, so each is decoded after this one.
            self._before = tokenizer.encode("a", add_special_tokens=False)

    def token_text(self, token: int) -> str:
        """As OpenAI does, it spells out the bytes of a token that is part of a character."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False) if self._tokenizer else ""

    def _token_bytes(self, token: int) -> bytes:
        name = self._tokenizer.convert_ids_to_tokens(token) if self._tokenizer else None
        if name is None:
            return b""
        text = self.decode([*self._before, token]).removeprefix(self.decode(self._before))
        if "\ufffd" in text:
            if match := BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if BYTE_OF_CHARACTER.keys() >= set(name):
                return bytes(BYTE_OF_CHARACTER[character] for character in name)
        return text.encode()
