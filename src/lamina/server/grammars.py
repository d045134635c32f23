"""Grammars, in llguidance's Lark, for tool calls, and for reasoning before a constrained answer."""

import json
import re
from typing import Any

from llguidance import LLMatcher

from lamina.engine.grammar import JSON_WHITESPACE
from lamina.server.errors import ApiError
from lamina.server.protocol import Function

ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_PARAMETERS = {"type": "object", "properties": {}}
ANY_PARAMETERS = {"parameters": {"type": "object"}}
# Beside these, `additionalProperties: false` could forbid a key that the schema needs.
ADDS_KEYS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "additionalProperties"}
ANY_TEXT = r"/(.|\n)*/"


def tool_calls_rules(functions: list[Function], may_be_several: bool) -> str:
    """A call on each line, as `{"name": "f", "arguments": {...}}`. Models' own forms differ, but all can write this."""
    return "\n".join(['answer: call ("\\n" call)*' if may_be_several else "answer: call", *_call_rules(functions)])


def tagged_calls_rules(functions: list[Function], may_be_several: bool, tokenizer: Any) -> str:
    """Any text, in which `<tool_call>` tags hold calls. The arguments of the strict functions fit their schemas."""
    [opening] = _terminals(tokenizer, "<tool_call>")
    [closing] = _terminals(tokenizer, "</tool_call>")
    rules = [
        "answer: tagged* TEXT" if may_be_several else "answer: tagged | TEXT",
        f'tagged: before "\\n"? call "\\n"? {closing}',
        _text_until("before", opening),
        f"TEXT: {ANY_TEXT}",
    ]
    loosened = [function if function.strict else function.model_copy(update=ANY_PARAMETERS) for function in functions]
    return "\n".join(rules + _call_rules(loosened))


def _call_rules(functions: list[Function]) -> list[str]:
    rules = ["call: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
    for index, function in enumerate(functions):
        start = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        rules.append(f'call_{index}: {start} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: %json {_arguments_schema(function)}")
    return rules


def json_rules(response_format: dict[str, Any]) -> str | None:
    """None unless it is a well-formed request for JSON."""
    match response_format:
        case {"type": "json_object", **others} if not others:
            schema = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}, **others} if not others:
            pass
        case _:
            return None
    return f"answer: %json {json.dumps({'x-guidance': {'whitespace_pattern': JSON_WHITESPACE}} | schema)}"


def grammar(answer_rules: str, tokenizer: Any, delimiters: tuple[str, str] | None, is_reasoning: bool) -> str:
    """With the delimiters of reasoning, the model may reason first; and it does if the prompt has begun to."""
    if delimiters is None:
        return f"start: answer\n{answer_rules}"
    opening, closing = (_terminals(tokenizer, text) for text in delimiters)
    start = "reasoning" if is_reasoning else f"({' '.join(opening)} reasoning)?"
    rules = [
        f"start: {start} answer",
        f"reasoning: thoughts {' '.join(closing[1:])} /\\n{{0,2}}/",
        _text_until("thoughts", closing[0]),
    ]
    return "\n".join([*rules, answer_rules])


def _text_until(rule: str, terminal: str) -> str:
    """Text cannot match a control token, and so ends there. Before other text, it has to be told to."""
    lazy = "" if terminal.startswith("<") else "[lazy]"
    return f"{rule}{lazy}: {ANY_TEXT} {terminal}"


def _terminals(tokenizer: Any, text: str) -> list[str]:
    """llguidance knows an added token only by its id, if it is special or in angle brackets."""
    added = tokenizer.added_tokens_decoder
    ids = {
        token.content: index
        for index, token in added.items()
        if token.content in text and (token.special or re.fullmatch("<.*>", token.content))
    }
    longest_first = sorted(ids, key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text) if ids else [text]
    return [f"<[{ids[part]}]>" if part in ids else json.dumps(part) for part in parts if part]


def _arguments_schema(function: Function) -> str:
    """A schema allows keys that it does not name, but a function cannot take those."""
    schema: dict[str, Any] = {"type": "object"} | (function.parameters or NO_PARAMETERS) | {"x-guidance": ONE_LINE}
    properties = schema.get("properties")
    required = schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list) and not ADDS_KEYS & schema.keys():
        schema["additionalProperties"] = not all(str(name) in properties for name in required)
    text = json.dumps(schema)
    problem = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(text))
    if problem or schema["type"] != "object":
        cause = problem.splitlines()[0] if problem else "their type is not object"
        raise ApiError(f"the parameters of {function.name} cannot be enforced ({cause:.200}); change them", "tools")
    return text
