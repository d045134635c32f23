"""From the text of an answer, as it comes, to the parts of a message: reasoning, content and tool calls."""

import json
import re
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from lamina.server.response_templates import Spec

CALL_START = re.compile(r'\{"name": "([^"]+)", "arguments": ')  # as grammars.py has it
MALFORMED = (ValueError, LookupError, TypeError, RecursionError)  # what a model's bad call makes the parser raise


@dataclass
class Parts:
    """What some text adds to a message."""

    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # a stream's: each has an index


class MessageParser:
    """This one takes all the text for content."""

    has_called = False  # Its tool calls are whole.

    def feed(self, text: str, finish_reason: str | None) -> Parts:
        return Parts(text)


class TemplateParser(MessageParser):
    """transformers' parser, by a response template. A call that is malformed or cut off stays in the content."""

    def __init__(
        self,
        template: Spec,
        prompt: str,
        tools: list[Any],
        special_tokens: list[str],
        max_calls: int | None = None,
        continues: bool = False,
    ) -> None:
        self._template = template
        self._tools = tools
        self._max_calls = max_calls
        special = "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(special)
        self._unit = re.compile(f"{special}|.", re.DOTALL)
        try:
            self._parser = ResponseParser(template, prefix=prompt, tools=tools)
        except MALFORMED:  # in the message that is being continued
            self._parser = ResponseParser(template, prefix="", tools=tools)
        events = self._parser.initial_events
        # The fields that have some text, and the whitespace that each has held back, since it may be its end.
        self._begun = {event["field"] for event in events if event.get("text", "").strip()}
        self._trailing_space = defaultdict[str, str](str)
        self._open_field = events[-1]["field"] if events and events[-1]["type"] != "region_close" else None
        if continues and not self.is_reasoning:
            self._begun.add("content")
        self._unsent = ""  # the text since the last that was given out
        self._num_calls = 0
        self.may_reason = not events  # The prompt has written nothing of the answer.

    @property
    def is_reasoning(self) -> bool:
        return self._open_field == "reasoning_content"

    def feed(self, text: str, finish_reason: str | None) -> Parts:
        parts = Parts()
        # When the parser raises, it loses the events of that call. So each gets one character or special token.
        for unit in self._unit.findall(text):
            self._unsent += unit
            try:
                self._take(self._parser.feed(unit), parts)
            except MALFORMED:
                self._give_up(parts)
        if finish_reason == "length" and self._open_field == "tool_calls":
            self._give_up(parts)
        elif finish_reason:
            try:
                self._take(self._parser.finalize()[1], parts)
            except MALFORMED:
                self._give_up(parts)
        return parts

    def _take(self, events: list[dict[str, Any]], parts: Parts) -> None:
        for event in events:
            name = event["field"]
            self._open_field = None if event["type"] == "region_close" else name
            if event["type"] == "region_chunk" and name in ("content", "reasoning_content"):
                self._add_text(name, event["text"], parts)
                self._unsent = self._unsent.partition(event["text"])[2]
            elif event["type"] == "region_close" and name != "content":
                if name == "tool_calls":
                    self._add_calls(event["value"], parts)
                self._unsent = ""

    def _give_up(self, parts: Parts) -> None:
        self._add_text("content", self._unsent, parts)
        self._unsent = ""
        self._open_field = None
        self._parser = ResponseParser(self._template, prefix="", tools=self._tools)

    def _add_text(self, name: str, text: str, parts: Parts) -> None:
        text = self._trailing_space[name] + self._special.sub("", text)
        if name not in self._begun:
            text = text.lstrip()
        shown = text.rstrip()
        self._trailing_space[name] = text[len(shown) :]
        if shown:
            self._begun.add(name)
            setattr(parts, name, getattr(parts, name) + shown)

    def _add_calls(self, value: Any, parts: Parts) -> None:
        calls = [call["function"] for call in (value if isinstance(value, list) else [value])]
        written = [(call["name"], _arguments_text(call["arguments"])) for call in calls]
        if not all(isinstance(name, str) for name, _ in written):
            raise ValueError("a call has no name")
        for name, arguments in written:
            if self._num_calls != self._max_calls:
                parts.tool_calls.append(_new_call(self._num_calls, name, arguments))
                self._num_calls += 1
                self.has_called = True


class ForcedCallParser(MessageParser):
    """Reads the content as the lines that `tool_calls_rules` allows. The arguments stream as they come."""

    def __init__(self, inner: MessageParser) -> None:
        self._inner = inner
        self._line = ""
        self._index = 0
        self._num_sent = 0  # characters of the line

    def feed(self, text: str, finish_reason: str | None) -> Parts:
        parts = self._inner.feed(text, finish_reason)
        first, *others = parts.content.split("\n")
        parts.content = ""
        self._extend(first, parts)
        for line in others:
            self._line = ""
            self._index += 1
            self._num_sent = 0
            self._extend(line, parts)
        if finish_reason and not self._num_sent:  # It was cut off before its name was whole.
            parts.content = self._line
        if finish_reason == "stop":  # One of `stop` may have cut it off.
            self.has_called = _is_json(self._line)
        return parts

    def _extend(self, text: str, parts: Parts) -> None:
        self._line += text
        start = CALL_START.match(self._line)
        if not start:
            return
        end = len(self._line.removesuffix("}"))  # That brace may be the line's own.
        arguments = self._line[max(self._num_sent, start.end()) : end]
        if not self._num_sent:
            parts.tool_calls.append(_new_call(self._index, start[1], arguments))
        elif arguments:
            parts.tool_calls.append({"index": self._index, "function": {"arguments": arguments}})
        self._num_sent = end


def _new_call(index: int, name: str, arguments: str) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, allow_nan=False)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except MALFORMED:
        return False
    return True
