"""The engine as the routes see it: a name, a context, and options in OpenAI's meanings."""

import json
import time
from collections.abc import Mapping
from typing import Any

from lamina.api import Engine
from lamina.errors import brief
from lamina.server import limits
from lamina.server.conversation import ChatFormat, count_characters
from lamina.server.errors import ApiError
from lamina.server.protocol import Conversation, GenerationBody
from lamina.server.vocabulary import Vocabulary

SAME_IN_THE_ENGINE = {"stop", "top_p", "min_p", "logit_bias", "ignore_eos", "batch_invariant", "response_format"}
SAME_IN_THE_ENGINE |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}
ONLY_FOR_SAMPLING = ("top_p", "min_p")


class ServedModel:
    def __init__(self, engine: Engine, name: str, options: Mapping[str, Any]) -> None:
        """`options` are the operator's, for every request."""
        self.engine = engine
        self.name = name
        self.vocabulary = Vocabulary(engine.tokenizer)
        self.chat = ChatFormat(engine)
        self._options = options
        self._created = int(time.time())

    @property
    def card(self) -> dict[str, Any]:
        about = {"id": self.name, "object": "model", "created": self._created, "owned_by": "lamina"}
        return about | {"max_model_len": self.engine.context_length}

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"there is no model {brief(name)} here; use {self.name}", "model", 404, "model_not_found")

    def require_tokenizer(self, param: str) -> Any:
        if self.engine.tokenizer is None:
            raise ApiError("this model has no tokenizer; send token ids to /v1/completions", param)
        return self.engine.tokenizer

    def check_characters(self, count: int, param: str) -> None:
        """Refuses at once a text that cannot fit, where tokenizing it would take seconds."""
        if count > self.engine.context_length * self.vocabulary.longest_token:
            raise self._too_long(f"the prompt has {count:,} characters", param)

    def encode_chat(self, body: Conversation) -> tuple[list[dict[str, Any]], dict[str, Any], list[int]]:
        """The messages and keywords for the engine, and the prompt that it will make of them."""
        self.require_tokenizer("messages")
        self.check_characters(count_characters(body), "messages")
        messages, keywords = self.chat.arguments(body)
        return messages, keywords, self.engine.encode_chat(messages, **keywords)

    def check_lengths(self, prompts: list[list[int]], n: int, max_tokens: int | None, param: str) -> None:
        longest = max(map(len, prompts))
        if longest + (max_tokens or 1) > self.engine.context_length:
            raise self._too_long(f"the prompt has {longest} and the answer may have {max_tokens or 1}", param)
        choices = n * len(prompts)
        if choices > limits.MAX_CHOICES:
            raise ApiError(f"prompts times n is {choices:,}, over the limit of {limits.MAX_CHOICES:,}; lower n", "n")
        if choices > 1 and n * sum(map(len, prompts)) > limits.MAX_BATCH_TOKENS:
            raise ApiError(
                f"the choices' prompts have over {limits.MAX_BATCH_TOKENS:,} tokens in all; split them", param
            )

    def options(self, body: GenerationBody, max_tokens: int | None) -> dict[str, Any]:
        """What a request leaves out is the checkpoint's, or else OpenAI's: sampling at temperature 1, with no top-k."""
        check_schema_size(body.response_format, "response_format")
        defaults = self.engine.generation_defaults
        options = dict(self._options)
        options |= {name: value for name, value in body if name in SAME_IN_THE_ENGINE and value is not None}
        options |= {"max_new_tokens": max_tokens, "num_return_sequences": body.n, "num_beams": 1}
        if body.min_tokens is not None:
            options["min_new_tokens"] = body.min_tokens
        if body.seed is not None:
            options.setdefault("batch_invariant", True)
        temperature = defaults.get("temperature") if body.temperature is None else body.temperature
        if temperature == 0:
            greedy = {name: value for name, value in options.items() if name not in ONLY_FOR_SAMPLING}
            # The engine gives several texts for a prompt only when it samples.
            return greedy | (
                {"do_sample": True, "temperature": 1.0, "top_k": 1} if body.n > 1 else {"do_sample": False}
            )
        top_k = defaults.get("top_k") if body.top_k is None else body.top_k
        options |= {"do_sample": True, "temperature": temperature, "top_k": max(0, top_k or 0)}
        if body.seed is not None:
            options["seed"] = body.seed % 2**64
        return options

    def _too_long(self, request: str, param: str) -> ApiError:
        """Clients look for OpenAI's words, as well as for its code."""
        limit = f"this model's maximum context length is {self.engine.context_length} tokens"
        message = f"{limit}, but {request}; shorten the prompt, or lower max_tokens"
        return ApiError(message, param, code="context_length_exceeded")


def check_schema_size(schema: Any, param: str) -> None:
    if len(json.dumps(schema)) > limits.MAX_SCHEMA_CHARACTERS:
        raise ApiError(f"{param} has over {limits.MAX_SCHEMA_CHARACTERS:,} characters of schema; shorten it", param)
