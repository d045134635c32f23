"""The engine as the routes see it: a name, a context, and options in OpenAI's meanings."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from lamina.api import Engine
from lamina.errors import brief
from lamina.server import limits
from lamina.server.conversation import ChatFormat
from lamina.server.errors import ApiError
from lamina.server.protocol import Conversation, GenerationBody
from lamina.server.vocabulary import Vocabulary

SAME_IN_THE_ENGINE = {"stop", "top_p", "min_p", "logit_bias", "ignore_eos", "batch_invariant", "response_format"}
SAME_IN_THE_ENGINE |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}
ONLY_FOR_SAMPLING = ("top_p", "min_p")
FIRST_TRY_CHARACTERS = 6  # for each token of the context. Usual text has about 4.
CUT_WORD_TOKENS = 64  # A word that is cut off may have more tokens than the whole of it.
SCHEMA_KEYS = {"name", "description", "schema", "strict"}


@dataclass(frozen=True)
class RenderedChat:
    messages: list[dict[str, Any]]  # as the engine takes them
    keywords: dict[str, Any]  # that go with those
    text: str
    continues: bool  # the last message, instead of starting an answer
    tokens: list[int]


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

    def encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """Megabytes would take seconds and gigabytes, so a long text is first tried by ever longer beginnings."""
        encode = partial(self.require_tokenizer(param).encode, add_special_tokens=add_special_tokens, verbose=False)
        context = self.engine.context_length
        length = FIRST_TRY_CHARACTERS * context
        while length < len(text):
            if len(encode(text[:length])) > context + CUT_WORD_TOKENS:
                raise self._too_long(f"the prompt's first {length:,} characters already have more", param)
            length *= 2
        return encode(text)

    def chat_prompt(self, body: Conversation) -> RenderedChat:
        self.require_tokenizer("messages")
        messages, keywords = self.chat.arguments(body)
        text, continues = self.engine.render_chat(messages, **keywords)
        return RenderedChat(messages, keywords, text, continues, self.encode(text, False, "messages"))

    def check_length(self, prompt: list[int], max_tokens: int | None, param: str) -> None:
        if len(prompt) + (max_tokens or 1) > self.engine.context_length:
            raise self._too_long(f"the prompt has {len(prompt)} and the answer may have {max_tokens or 1}", param)

    def options(self, body: GenerationBody, max_tokens: int | None) -> dict[str, Any]:
        """What a request leaves out is the checkpoint's, or else OpenAI's: sampling at temperature 1, with no top-k."""
        _check_response_format(body.response_format)
        defaults = self.engine.generation_defaults
        options = dict(self._options)
        options |= {name: value for name, value in body if name in SAME_IN_THE_ENGINE and value is not None}
        options |= {"max_new_tokens": max_tokens, "num_return_sequences": body.n, "num_beams": 1}
        if body.min_tokens is not None:
            _check_min_tokens(body.min_tokens, body.stop, max_tokens)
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


def _check_min_tokens(min_tokens: int, stop: list[str], max_tokens: int | None) -> None:
    if min_tokens and stop:
        raise ApiError("min_tokens holds back only the end token, and so is not supported with stop; drop one", "stop")
    if max_tokens and min_tokens > max_tokens:
        raise ApiError("min_tokens is more than max_tokens; lower it", "min_tokens")


def _check_response_format(response_format: dict[str, Any]) -> None:
    """The engine checks the rest."""
    check_schema_size(response_format, "response_format")
    about = response_format.get("json_schema")
    if isinstance(about, dict) and (unknown := about.keys() - SCHEMA_KEYS):
        name = f"response_format.json_schema.{min(unknown):.80}"
        raise ApiError(f"{name} is not supported here; leave it out, or move it into schema", name)


def check_batch_tokens(choices: int, tokens: int, param: str) -> None:
    if choices > 1 and tokens > limits.MAX_BATCH_TOKENS:
        raise ApiError(f"the choices' prompts have over {limits.MAX_BATCH_TOKENS:,} tokens in all; split them", param)


def check_schema_size(schema: Any, param: str) -> None:
    if len(json.dumps(schema)) > limits.MAX_SCHEMA_CHARACTERS:
        raise ApiError(f"{param} has over {limits.MAX_SCHEMA_CHARACTERS:,} characters of schema; shorten it", param)
