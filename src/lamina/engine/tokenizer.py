"""Between text and tokens, with the checks on what users hand in."""

import operator
from collections.abc import Mapping
from typing import Any

from lamina.engine.options import as_lists
from lamina.engine.scheduler import common_prefix_length
from lamina.errors import UsageError, first_line


class Tokenizer:
    """Wraps transformers' tokenizer. A model without one still takes token ids."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self.wrapped = tokenizer
        self.vocab_size = vocab_size

    def require(self, purpose: str) -> Any:
        if self.wrapped is None:
            raise UsageError(f"{purpose} needs a tokenizer, and this model has none; add its files, or use token ids")
        return self.wrapped

    def encode_prompts(self, prompts: Any, valid_lengths: tuple[int, ...] | None = None) -> list[list[int]]:
        """Token ids for a string, a list of ids, or a list or left-padded tensor of either."""
        prompts = as_lists(prompts)
        if isinstance(prompts, str) or (isinstance(prompts, list | tuple) and prompts and _is_id(prompts[0])):
            prompts = [prompts]
        if not isinstance(prompts, list | tuple):
            raise UsageError(f"prompts cannot be a {type(prompts).__name__}; give strings, or lists of token ids")
        if valid_lengths is not None:
            prompts = _without_padding(prompts, valid_lengths)
        return [
            self.encode_prompt(prompt, f"prompt {index + 1}" if len(prompts) > 1 else "the prompt")
            for index, prompt in enumerate(prompts)
        ]

    def encode_prompt(self, prompt: Any, what: str) -> list[int]:
        if isinstance(prompt, str) and prompt:
            prompt = self._encode(prompt, what, add_special_tokens=True)
        try:
            ids = [operator.index(token) for token in as_lists(prompt)]
        except TypeError:
            raise UsageError(f"{what} must be a string or a list of integer token ids; messages go to chat") from None
        if not ids:
            raise UsageError(f"{what} is empty; give at least one token")
        self.check_ids(ids, what)
        return ids

    def check_ids(self, ids: Any, what: str) -> None:
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                raise UsageError(f"{what} has the token id {token}; this model's run from 0 to {self.vocab_size - 1}")

    def encode_chat(self, messages: Any) -> list[int]:
        tokenizer = self.require("chat")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not is_conversation(messages) or not all("role" in message for message in messages):
            raise UsageError('messages must be a list like [{"role": "user", "content": "Hello"}]')
        if not tokenizer.chat_template:
            raise UsageError("this model has no chat template; use generate, or an instruction-tuned model")
        try:
            prompt = tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template is a program, and refuses in its own way.
            raise UsageError(f"the chat template refused these messages: {first_line(error)}") from None
        return self._encode(prompt, "the conversation", add_special_tokens=False)

    def decode(self, ids: list[int], keep_special: bool = False) -> str:
        if self.wrapped is None:
            return ""
        # Cleaning up spaces would rewrite text that a stream has already sent.
        return self.wrapped.decode(ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)

    def completes_stop_string(self, tokens: list[int], stop_strings: tuple[str, ...]) -> bool:
        """Whether the last token holds the end of a stop string."""
        tail = tokens[-(4 * max(map(len, stop_strings)) + 1) :]  # A character is four byte tokens at most.
        before = self.decode(tail[:-1], keep_special=True)
        after = self.decode(tail, keep_special=True)
        unchanged = common_prefix_length(before, after)
        return any(stop in after[max(0, unchanged - len(stop) + 1) :] for stop in stop_strings)

    def _encode(self, text: str, what: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self.require("a text prompt")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(f"{what} is not valid Unicode; check the encoding that it was read with") from None
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, Mapping) for item in value)


def _is_id(value: Any) -> bool:
    return isinstance(as_lists(value), int)


def _without_padding(prompts: Any, lengths: tuple[int, ...]) -> list[Any]:
    prompts = [as_lists(prompt) for prompt in prompts]
    if len(lengths) != len(prompts) or not all(isinstance(prompt, list | tuple) for prompt in prompts):
        raise UsageError(f"valid_sequence_lengths has {len(lengths)} entries, and needs as many lists of token ids")
    for prompt, length in zip(prompts, lengths, strict=True):
        if length > len(prompt):
            raise UsageError(f"valid_sequence_lengths has {length} for a prompt of {len(prompt)} tokens; correct it")
    return [prompt[-length:] for prompt, length in zip(prompts, lengths, strict=True)]
