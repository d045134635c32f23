"""Grammars, in llguidance's Lark, for a tool call that must be made, and for reasoning before a constrained answer."""

import json
import re
from typing import Any

from lamina.engine.grammar import JSON_WHITESPACE
from lamina.server.protocol import Function

ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
NO_PARAMETERS = {"type": "object", "properties": {}}
# Beside these, `additionalProperties: false` could forbid a key that the schema needs.
ADDS_KEYS = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "additionalProperties"}
ANY_TEXT = r"/(.|\n)*/"


def tool_calls_rules(functions: list[Function], may_be_several: bool) -> str:
    """A call on each line, as `{"name": "f", "arguments": {...}}`. Models' own forms differ, but all can write this."""
    rules = ['answer: call ("\\n" call)*' if may_be_several else "answer: call"]
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        start = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        rules.append(f'call_{index}: {start} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: %json {json.dumps(_arguments_schema(function))}")
    return "\n".join(rules)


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
    # Text cannot match a control token, and so ends there. Before other text, it has to be told to.
    lazy = "" if closing[0].startswith("<") else "[lazy]"
    rules = [
        f"start: {start} answer",
        f"reasoning: thoughts {' '.join(closing[1:])} /\\n{{0,2}}/",
        f"thoughts{lazy}: {ANY_TEXT} {closing[0]}",
    ]
    return "\n".join([*rules, answer_rules])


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


def _arguments_schema(function: Function) -> dict[str, Any]:
    """A schema allows keys that it does not name, but a function cannot take those."""
    schema: dict[str, Any] = {"type": "object"} | (function.parameters or NO_PARAMETERS) | {"x-guidance": ONE_LINE}
    properties = schema.get("properties")
    required = schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list) and not ADDS_KEYS & schema.keys():
        schema["additionalProperties"] = not all(str(name) in properties for name in required)
    return schema
