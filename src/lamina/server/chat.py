"""`/v1/chat/completions`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from lamina.engine.completion import Delta
from lamina.errors import brief
from lamina.server import grammars
from lamina.server.answer import Answer
from lamina.server.conversation import offered_tools
from lamina.server.errors import ApiError
from lamina.server.logprobs import chat_logprobs
from lamina.server.model import ServedModel, check_schema_size
from lamina.server.parsing import ForcedCallParser, MessageParser, TemplateParser
from lamina.server.protocol import ChatBody, Function
from lamina.server.response_templates import reasoning_delimiters, template_with

Reading = tuple[Callable[[], MessageParser], dict[str, Any]]  # a parser for each choice, and the options that it needs
KEEP_SPECIAL_TOKENS = {"skip_special_tokens": False}  # They may be delimiters.
USE_REQUIRED = 'or use tool_choice "required"'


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
        forced = _forced_functions(body)
        options = model.options(body, max_tokens)
        messages, keywords, prompt = model.encode_chat(body)
        model.check_lengths([prompt], body.n, max_tokens, "messages")
        self._new_parser, for_parser = _reading(model, body, forced, prompt)
        self._parsers: dict[int, MessageParser] = {}  # by the index of each choice that has begun
        options |= keywords | for_parser | {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
        super().__init__(model, body, messages, len(prompt), options)

    def choice(self, delta: Delta) -> dict[str, Any] | None:
        message: dict[str, Any] = {}
        if delta.index not in self._parsers:
            self._parsers[delta.index] = self._new_parser()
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
            return (
                choice | {"delta": message} if message or logprobs or finish_reason or self._returns_token_ids else None
            )
        for call in parts.tool_calls:
            del call["index"]
        if parts.tool_calls and not parts.content:
            message["content"] = None
        return choice | {"message": message | {"refusal": None}}


def _forced_functions(body: ChatBody) -> list[Function]:
    """Those of which one must be called."""
    functions = [tool.function for tool in body.tools]
    if body.tool_choice == "none" or (body.tool_choice == "auto" and not functions):
        return []
    if body.response_format != {"type": "text"}:
        raise ApiError(
            'response_format is not supported with tools; drop it, or use tool_choice "none"', "response_format"
        )
    if body.tool_choice == "auto":
        if any(function.strict for function in functions):
            raise ApiError(f'strict is not supported with tool_choice "auto"; drop it, {USE_REQUIRED}', "tools")
        return []
    if not functions:
        raise ApiError("tool_choice asks for a call, but there are no tools; add them", "tool_choice")
    if body.tool_choice != "required":
        name = body.tool_choice["function"]["name"]
        functions = [function for function in functions if function.name == name][:1]
        if not functions:
            raise ApiError(f"tool_choice names {brief(name)}, which is not among the tools; add it", "tool_choice")
    check_schema_size([function.parameters for function in functions], "tools")
    return functions


def _reading(model: ServedModel, body: ChatBody, forced: list[Function], prompt: list[int]) -> Reading:
    if forced:
        may_be_several = body.tool_choice == "required" and body.parallel_tool_calls
        new_parser, options = _constrained(model, grammars.tool_calls_rules(forced, may_be_several), prompt)
        return lambda: ForcedCallParser(new_parser()), options
    tools = offered_tools(body)
    if tools and not model.chat.reads_tool_calls:
        cause = 'tool_choice "auto" is not supported, as the form of this model\'s tool calls is unknown'
        raise ApiError(f"{cause}; give its tokenizer a response_template, {USE_REQUIRED}", "tool_choice")
    template = model.chat.response_template(with_tools=bool(tools))
    if reasoning_delimiters(template) and (rules := grammars.json_rules(body.response_format)):
        return _constrained(model, rules, prompt)
    if body.response_format != {"type": "text"} or template["fields"].keys() == {"content"}:
        return MessageParser, {}
    max_calls = None if body.parallel_tool_calls else 1
    text = model.vocabulary.decode(prompt)
    return partial(
        TemplateParser, template, text, tools, model.vocabulary.special_tokens, max_calls
    ), KEEP_SPECIAL_TOKENS


def _constrained(model: ServedModel, answer_rules: str, prompt: list[int]) -> Reading:
    """An answer that follows a grammar, after any reasoning."""
    template = model.chat.response_template(with_tools=False)
    delimiters = reasoning_delimiters(template)
    after_prompt = TemplateParser(template, model.vocabulary.decode(prompt), [], [])
    if not (after_prompt.is_reasoning or after_prompt.may_reason):
        delimiters = None
    grammar = grammars.grammar(answer_rules, model.engine.tokenizer, delimiters, after_prompt.is_reasoning)
    options = {"response_format": {"type": "grammar", "grammar": grammar}}
    if delimiters is None:
        return MessageParser, options
    opening, closing = delimiters
    # Only at the start: in the answer, the same characters are part of a JSON string.
    template = template_with(reasoning={"open_pattern": rf"\A{re.escape(opening)}", "close": closing})
    template["start_anchor_pattern"] = r"\A"
    return partial(
        TemplateParser, template, opening if after_prompt.is_reasoning else "", [], []
    ), options | KEEP_SPECIAL_TOKENS
