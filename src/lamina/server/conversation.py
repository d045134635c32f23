"""From a request's messages and tools to what the model's chat template takes."""

import json
from contextlib import suppress
from typing import Any

from lamina.api import Engine
from lamina.errors import LaminaError
from lamina.server.errors import ApiError
from lamina.server.protocol import Conversation, Message
from lamina.server.response_templates import JSON_IN_TAGS, Spec, response_template_of, template_with

TOOLS_PROMPT = """You can call these functions:
{tools}
To call one, write <tool_call>{{"name": NAME, "arguments": ARGUMENTS}}</tool_call> with the arguments in JSON."""
PROBE_MESSAGES = [{"role": "user", "content": "Hello"}]
PROBE_FUNCTION = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
MISTRAL_ID_LENGTH = 9  # Its templates refuse any other.


class ChatFormat:
    """How one model's conversations are written and read. Where its template lacks tools, they are written as text."""

    def __init__(self, engine: Engine) -> None:
        source = getattr(engine.tokenizer, "chat_template", None) or ""
        self._source = "\n".join(source.values()) if isinstance(source, dict) else source
        self._takes_tools = _takes_tools(engine)
        self._response_template = response_template_of(engine.tokenizer) or template_with()
        fields = self._response_template["fields"]
        for other_name in fields.keys() & {"thinking", "reasoning"}:
            fields["reasoning_content"] = fields.pop(other_name)
        is_the_tokenizers = bool(getattr(engine.tokenizer, "response_template", None))
        if not (self._takes_tools or (is_the_tokenizers and "tool_calls" in fields)):
            fields["tool_calls"] = JSON_IN_TAGS

    def response_template(self, with_tools: bool) -> Spec:
        fields = self._response_template["fields"]
        wanted = {name: field for name, field in fields.items() if with_tools or name != "tool_calls"}
        return self._response_template | {"fields": wanted}

    def arguments(self, body: Conversation) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The messages for `engine.chat`, and its keywords."""
        if body.reasoning_effort is not None and "reasoning_effort" not in self._source:
            message = "reasoning_effort is not supported by this model's chat template; leave it out"
            raise ApiError(message, "reasoning_effort", code="unsupported_parameter")
        messages = [self._message(message) for message in body.messages]
        tools = offered_tools(body)
        variables = dict(body.chat_template_kwargs)
        for name in ("reasoning_effort", "add_generation_prompt", "continue_final_message"):
            if getattr(body, name) is not None:
                variables[name] = getattr(body, name)
        if self._takes_tools:
            return messages, {"tools": tools or None, "chat_template_kwargs": variables}
        return _with_tools_as_text(messages, tools), {"chat_template_kwargs": variables}

    def _message(self, given: Message) -> dict[str, Any]:
        message = given.model_dump(exclude_none=True)
        if given.role == "developer" and "developer" not in self._source:
            message["role"] = "system"
        if given.role == "assistant":
            message.setdefault("content", "")
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            message["reasoning_content"] = reasoning
            if not message.get("content"):  # gpt-oss's name for it. Its template refuses a call that has both.
                message["thinking"] = reasoning
        calls = message.pop("tool_calls", [])
        if "[TOOL_CALLS]" in self._source:
            for owner, key in [(message, "tool_call_id"), *((call, "id") for call in calls)]:
                if key in owner:
                    owner[key] = str(owner[key])[-MISTRAL_ID_LENGTH:].rjust(MISTRAL_ID_LENGTH, "0")
        if calls and self._takes_tools and "tool_calls" in self._source:
            message["tool_calls"] = calls
        elif calls:
            message["content"] = "\n".join(filter(None, [_text(message), *map(_call_as_text, calls)]))
        return message


def offered_tools(body: Conversation) -> list[dict[str, Any]]:
    return [] if body.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in body.tools]


def _takes_tools(engine: Engine) -> bool:
    with suppress(LaminaError):
        tools = [{"type": "function", "function": PROBE_FUNCTION}]
        return engine.render_chat(PROBE_MESSAGES, tools=tools) != engine.render_chat(PROBE_MESSAGES)
    return False


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _call_as_text(call: dict[str, Any]) -> str:
    function = call["function"]
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f'<tool_call>{{"name": {json.dumps(function["name"])}, "arguments": {text}}}</tool_call>'


def _with_tools_as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """It adds no role and no turn: some templates have no system role, and want the others to alternate."""
    written: list[dict[str, Any]] = []
    follows_a_result = False
    for message in messages:
        result = f"<tool_response>{_text(message)}</tool_response>"
        if message["role"] != "tool":
            written.append(message)
        elif follows_a_result:
            written[-1]["content"] += f"\n{result}"
        else:
            written.append({"role": "user", "content": result})
        follows_a_result = message["role"] == "tool"
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        written[0] = written[0] | {"content": f"{TOOLS_PROMPT.format(tools=listed)}\n\n{_text(written[0])}"}
    return written
