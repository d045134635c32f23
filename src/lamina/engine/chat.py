"""From messages to a prompt, through the model's chat template."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeGuard

import jinja2.meta

from lamina.engine.tokenizer import Tokenizer
from lamina.errors import UsageError, brief, first_line

EXAMPLE = '[{"role": "user", "content": "Hello"}]'
# Arguments of transformers' `apply_chat_template` that would change what it returns, and not the prompt.
RESERVED = {"tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"}
RESERVED |= {"return_assistant_tokens_mask", "conversation", "messages", "self"}
SWITCHES = ("continue_final_message", "add_generation_prompt")
TOOL_ROLES = ("tool", "function", "ipython")
PROBE_TEXT = "Lamina probes this template."


class ChatText(NamedTuple):
    text: str
    continues: bool  # the last message, instead of starting an answer


class ChatPrompt(NamedTuple):
    tokens: list[int]
    continues: bool


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, Mapping) for item in value)


def is_batch_of_conversations(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, list | tuple) for item in value)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def uses(self, variable: str) -> bool:
        return any(variable in _variables_of(source) for source in self._sources)

    @property
    def _sources(self) -> list[str]:
        templates = getattr(self._tokenizer.wrapped, "chat_template", None) or {}
        return list(templates.values()) if isinstance(templates, dict) else [templates]

    def encode(self, messages: Any, tools: Any = None, variables: Any = None) -> ChatPrompt:
        text, continues = self.render(messages, tools, variables)
        tokens = self._tokenizer.encode(text, "the conversation", add_special_tokens=False)
        return ChatPrompt(self._tokenizer.encode_prompt(tokens, "the conversation"), continues)

    def render(self, messages: Any, tools: Any = None, variables: Any = None) -> ChatText:
        """As in transformers' pipeline, a last message that is the assistant's is continued."""
        tokenizer = self._tokenizer.require("chat")
        messages = _checked_messages(messages)
        arguments = _checked_variables(variables)
        if not (tokenizer.chat_template or arguments.get("chat_template")):
            raise UsageError("this model has no chat template; use generate, or an instruction-tuned model")
        if tools is not None and not isinstance(tools, list | tuple):
            raise UsageError(f"tools cannot be a {type(tools).__name__}; give a list of JSON schemas or functions")
        if tools:
            if not (self.uses("tools") or "chat_template" in arguments):
                raise UsageError("this model's chat template has no place for tools; drop them, or use another model")
            arguments["tools"] = list(tools)
        last = messages[-1]
        is_unfinished = last["role"] == "assistant" and bool(last.get("content")) and not last.get("tool_calls")
        continues = arguments.setdefault(
            "continue_final_message", is_unfinished and not arguments.get("add_generation_prompt")
        )
        arguments.setdefault("add_generation_prompt", not continues)
        convert = self._as_string if self._takes_strings(arguments) else _in_parts
        messages = [convert(message) for message in messages]
        try:
            prompt = tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # A template is a program, and refuses in its own way.
            raise UsageError(f"the chat template refused these messages: {first_line(error):.300}") from None
        return ChatText(prompt, bool(continues))

    def _as_string(self, message: dict[str, Any]) -> dict[str, Any]:
        """Text parts are joined, unless the template reads more of them than their text."""
        parts = message.get("content")
        if not _is_parts(parts):
            return message
        other_keys = {str(key) for part in parts for key in part} - {"type", "text"}
        if any(key in source for key in other_keys for source in self._sources):
            return message
        return message | {"content": "".join(part["text"] for part in parts)}

    def _takes_strings(self, arguments: dict[str, Any]) -> bool:
        """Some templates of multimodal models only loop over a message's parts, and drop a plain string."""

        def renders(message: dict[str, Any]) -> bool:
            chosen = {name: arguments[name] for name in ("chat_template", "tools") if name in arguments}
            with suppress(Exception):
                return PROBE_TEXT in self._tokenizer.wrapped.apply_chat_template([message], tokenize=False, **chosen)
            return False

        probe = {"role": "user", "content": PROBE_TEXT}
        return renders(probe) or not renders(_in_parts(probe))


@lru_cache(maxsize=16)
def _variables_of(source: str) -> set[str]:
    without_own_tags = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # transformers adds these
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(without_own_tags)
        return jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateError as error:
        raise UsageError(f"this model's chat template is broken: {first_line(error):.200}; correct it") from None


def _checked_messages(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not is_conversation(messages) or not all(isinstance(message.get("role"), str) for message in messages):
        raise UsageError(f"messages must be a list like {EXAMPLE}")
    checked = []
    for number, given in enumerate(messages, 1):
        message = dict(given)
        if message.get("content") is not None:
            message["content"] = _checked_content(message["content"], message["role"], f"message {number}")
        elif message["role"] != "assistant":
            raise UsageError(f"message {number} has no content; give messages like {EXAMPLE}")
        if (calls := message.get("tool_calls")) is not None:
            if not isinstance(calls, list | tuple):
                raise UsageError(f"the tool_calls of message {number} cannot be {brief(calls)}; give a list")
            message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        checked.append(message)
    return checked


def _is_parts(content: Any) -> TypeGuard[list[Mapping[str, Any]]]:
    """Whether it is a list of text parts."""
    return isinstance(content, list | tuple) and all(_is_text_part(part) for part in content)


def _is_text_part(part: Any) -> bool:
    return _type_of(part) == "text" and isinstance(part.get("text"), str)


def _type_of(part: Any) -> str | None:
    return part["type"] if isinstance(part, Mapping) and isinstance(part.get("type"), str) else None


def _checked_content(content: Any, role: str, what: str) -> Any:
    """What is neither text nor parts goes to the template as data, as a tool's result may."""
    if _is_text_part(content):
        return [content]
    if isinstance(content, str) or role in TOOL_ROLES:
        return content
    if not isinstance(content, Mapping | list | tuple):
        raise UsageError(f"the content of {what} is a {type(content).__name__}; give a string, or a list of text parts")
    for part in [content] if isinstance(content, Mapping) else content:
        if _type_of(part) and not _is_text_part(part):
            raise UsageError(
                f"{what} has a part of type {brief(part['type'])} that is not text; Lamina takes only text"
            )
    return content


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's protocol has a call's arguments as JSON text. Templates take them as data, and would quote that text."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call


def _checked_variables(variables: Any) -> dict[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise UsageError(f"chat_template_kwargs cannot be {brief(variables)}; give a dict of the template's variables")
    if reserved := sorted(RESERVED & variables.keys()):
        raise UsageError(f"chat_template_kwargs cannot have {reserved[0]}, which is no variable; drop it")
    for name in SWITCHES:
        if not isinstance(variables.get(name, False), int | None):
            raise UsageError(f"{name} cannot be {brief(variables[name])}; give True or False")
    return dict(variables)
