"""`/v1/chat/completions`."""

from typing import Any

from lamina.engine.completion import Delta
from lamina.server.answer import Answer
from lamina.server.errors import ApiError
from lamina.server.logprobs import chat_logprobs
from lamina.server.model import ServedModel, check_batch_tokens
from lamina.server.output_format import output_format
from lamina.server.parsing import MessageParser
from lamina.server.protocol import ChatBody


class ChatAnswer(Answer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs: true; add that", "top_logprobs")
        if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
            raise ApiError("max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
        max_tokens = body.max_completion_tokens or body.max_tokens
        options = model.options(body, max_tokens)
        options["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        prompt = model.chat_prompt(body)
        model.check_length(prompt.tokens, max_tokens, "messages")
        check_batch_tokens(body.n, body.n * len(prompt.tokens), "messages")
        self._format = output_format(model, body, prompt)
        self._parsers: dict[int, MessageParser] = {}  # by the index of each choice that has begun
        options |= prompt.keywords | self._format.options
        super().__init__(model, body, prompt.messages, len(prompt.tokens), options)

    def next_choice(self, delta: Delta) -> dict[str, Any] | None:
        message: dict[str, Any] = {}
        if delta.index not in self._parsers:
            self._parsers[delta.index] = self._format.new_parser()
            message = {"role": "assistant", "content": ""}
        parser = self._parsers[delta.index]
        finish_reason: str | None = delta.completion.finish_reason if delta.completion else None
        parts = parser.feed(delta.text, finish_reason)
        message |= {name: part for name, part in vars(parts).items() if part}
        if finish_reason == "stop" and parser.has_called:
            finish_reason = "tool_calls"
        logprobs = chat_logprobs(self._model.vocabulary, delta.logprobs) if delta.logprobs else None
        choice = {"index": delta.index, "logprobs": logprobs, "finish_reason": finish_reason}
        if self._stream:
            has_news = message or logprobs or finish_reason or self._returns_token_ids
            return choice | {"delta": message} if has_news else None
        for call in parts.tool_calls:
            del call["index"]
        if parts.tool_calls and not parts.content:
            message["content"] = None
        return choice | {"message": message | {"refusal": None}}
