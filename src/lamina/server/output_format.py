"""What a chat's output may be, and how it is read: from a request's tools and format to a grammar and a parser."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lamina.errors import brief
from lamina.server import grammars
from lamina.server.conversation import offered_tools
from lamina.server.errors import ApiError
from lamina.server.model import RenderedChat, ServedModel, check_schema_size
from lamina.server.parsing import ForcedCallParser, MessageParser, TemplateParser
from lamina.server.protocol import ChatBody, Function
from lamina.server.response_templates import JSON_IN_TAGS, reasoning_delimiters, template_with

TEXT = {"type": "text"}
KEEP_SPECIAL_TOKENS = {"skip_special_tokens": False}  # They may be delimiters.
USE_REQUIRED = 'use tool_choice "required"'


@dataclass(frozen=True)
class OutputFormat:
    new_parser: Callable[[], MessageParser]  # for each choice
    options: dict[str, Any]  # for the engine


def output_format(model: ServedModel, body: ChatBody, prompt: RenderedChat) -> OutputFormat:
    has_tools = bool(offered_tools(body))
    is_forced = body.tool_choice not in ("none", "auto")
    if has_tools and body.response_format != TEXT:
        message = 'response_format is not supported with tools; drop it, or use tool_choice "none"'
        raise ApiError(message, "response_format")
    if prompt.continues and (is_forced or body.response_format != TEXT):
        name = "tool_choice" if is_forced else "response_format"
        raise ApiError(f"{name} cannot hold for a message that is continued; end with one of the user's", name)
    if is_forced:
        return _forced_calls(model, body, prompt)
    if has_tools:
        return _optional_calls(model, body, prompt)
    template = model.chat.response_template(with_tools=False)
    if reasoning_delimiters(template) and (rules := grammars.json_rules(body.response_format)):
        return _after_reasoning(model, rules, prompt)
    if body.response_format != TEXT or template["fields"].keys() == {"content"}:
        return OutputFormat(MessageParser, {})
    return _by_template(model, body, prompt)


def _by_template(model: ServedModel, body: ChatBody, prompt: RenderedChat) -> OutputFormat:
    tools = offered_tools(body)
    template = model.chat.response_template(with_tools=bool(tools))
    max_calls = None if body.parallel_tool_calls else 1
    special_tokens = model.vocabulary.special_tokens
    new_parser = partial(TemplateParser, template, prompt.text, tools, special_tokens, max_calls, prompt.continues)
    return OutputFormat(new_parser, KEEP_SPECIAL_TOKENS)


def _optional_calls(model: ServedModel, body: ChatBody, prompt: RenderedChat) -> OutputFormat:
    form = model.chat.response_template(with_tools=True)["fields"].get("tool_calls")
    if form is None:
        cause = 'tool_choice "auto" is not supported, as the form of this model\'s tool calls is unknown'
        raise ApiError(f"{cause}; give its tokenizer a response_template, or {USE_REQUIRED}", "tool_choice")
    unconstrained = _by_template(model, body, prompt)
    functions = [tool.function for tool in body.tools]
    if not any(function.strict for function in functions):
        return unconstrained
    if form != JSON_IN_TAGS:
        raise ApiError(f'this model cannot keep to strict with tool_choice "auto"; drop it, or {USE_REQUIRED}', "tools")
    check_schema_size([function.parameters for function in functions if function.strict], "tools")
    rules = grammars.tagged_calls_rules(functions, body.parallel_tool_calls, model.engine.tokenizer)
    return replace(unconstrained, options=unconstrained.options | _after_reasoning(model, rules, prompt).options)


def _forced_calls(model: ServedModel, body: ChatBody, prompt: RenderedChat) -> OutputFormat:
    functions = _forced_functions(body)
    check_schema_size([function.parameters for function in functions], "tools")
    may_be_several = body.tool_choice == "required" and body.parallel_tool_calls
    as_text = _after_reasoning(model, grammars.tool_calls_rules(functions, may_be_several), prompt)
    return replace(as_text, new_parser=lambda: ForcedCallParser(as_text.new_parser()))


def _forced_functions(body: ChatBody) -> list[Function]:
    """Those of which one must be called."""
    functions = [tool.function for tool in body.tools]
    if not functions:
        raise ApiError("tool_choice asks for a call, but there are no tools; add them", "tool_choice")
    if body.tool_choice == "required":
        return functions
    name = body.tool_choice["function"]["name"]
    for function in functions:
        if function.name == name:
            return [function]
    raise ApiError(f"tool_choice names {brief(name)}, which is not among the tools; add it", "tool_choice")


def _after_reasoning(model: ServedModel, answer_rules: str, prompt: RenderedChat) -> OutputFormat:
    """An answer that follows a grammar, after any reasoning."""
    template = model.chat.response_template(with_tools=False)
    state = TemplateParser(template, prompt.text, [], [])  # as the prompt leaves it
    delimiters = reasoning_delimiters(template) if state.is_reasoning or state.may_reason else None
    grammar = grammars.grammar(answer_rules, model.engine.tokenizer, delimiters, state.is_reasoning)
    options: dict[str, Any] = {"response_format": {"type": "grammar", "grammar": grammar}}
    if delimiters is None:
        return OutputFormat(MessageParser, options)
    opening, closing = delimiters
    # Only at the start: in the answer, the same characters are part of a JSON string.
    reasoning_first = template_with(reasoning={"open_pattern": rf"\A{re.escape(opening)}", "close": closing})
    reasoning_first["start_anchor_pattern"] = r"\A"
    new_parser = partial(TemplateParser, reasoning_first, opening if state.is_reasoning else "", [], [])
    return OutputFormat(new_parser, options | KEEP_SPECIAL_TOKENS)
