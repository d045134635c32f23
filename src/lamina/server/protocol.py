"""The bodies of requests: OpenAI's fields, and those that vLLM's clients add. Any other is refused by name."""

import json
from collections.abc import Iterable
from itertools import chain, islice
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lamina.errors import brief, first_line, suggestion
from lamina.server import limits
from lamina.server.errors import ApiError

# They say who is asking, or what OpenAI should keep or charge, and cannot change an answer.
WITHOUT_EFFECT = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# OpenAI's fields that Lamina lacks, with the values at which they change nothing.
UNSUPPORTED: dict[str, Any] = {"best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}
UNSUPPORTED |= {"functions": [], "function_call": "none"}
UNSUPPORTED |= dict.fromkeys(["audio", "moderation", "web_search_options"])
TOO_DEEP = f"the body is nested more than {limits.MAX_NESTING} deep; flatten it"


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, frozen=True)


class Body(Strict):
    example: ClassVar[str]

    model: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """A field that is null is not given, and as in JSON Schema, 8.0 is a whole number."""
        fields = {}
        for name, value in _json_object(content, cls.example).items():
            if value is None or name in WITHOUT_EFFECT:
                continue
            if name in cls.model_fields:
                fields[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif name not in UNSUPPORTED or value != UNSUPPORTED[name]:
                hint = "" if name in UNSUPPORTED else suggestion(name[:80], cls.model_fields)
                message = f"{name:.80} is not supported here{hint or '; leave it out'}"
                raise ApiError(message, name[:80], code="unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _first_problem(error) from None


def _json_object(content: bytes, example: str) -> dict[str, Any]:
    def refuse_constant(name: str) -> NoReturn:
        raise ValueError(f"it has {name}")

    try:
        value = json.loads(content, parse_constant=refuse_constant)
        _check_size(value)
        json.dumps(value, ensure_ascii=False).encode()  # An escape can spell half of a surrogate pair.
    except RecursionError:
        raise ApiError(TOO_DEEP) from None
    except ValueError as error:
        raise ApiError(f"the body is not JSON ({first_line(error):.200}); send one like {example}") from None
    if not isinstance(value, dict):
        raise ApiError(f"the body must be a JSON object, like {example}")
    return value


def _check_size(value: Any) -> None:
    """Validation holds the GIL, and makes an error for every key that it does not know."""
    num_keys = 0
    members: Iterable[Any] = [value]
    for _ in range(limits.MAX_NESTING + 1):
        level = list(islice((member for member in members if isinstance(member, (dict, list))), limits.MAX_KEYS + 1))
        if not level:
            return
        num_keys += len(level) + sum(len(outer) for outer in level if isinstance(outer, dict))
        if num_keys > limits.MAX_KEYS:
            raise ApiError(f"the body has over {limits.MAX_KEYS:,} keys, objects and arrays; send less in one request")
        members = chain.from_iterable(outer.values() if isinstance(outer, dict) else outer for outer in level)
    raise ApiError(TOO_DEEP)


def _first_problem(error: ValidationError) -> ApiError:
    problem = error.errors(include_url=False)[0]
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in problem["loc"])
    name = name.removeprefix(".")
    if problem["type"] == "missing":
        return ApiError(f"{name} is missing; add it", name, code="missing_required_parameter")
    if problem["type"] == "extra_forbidden":
        return ApiError(f"{name} is not supported here; leave it out", name, code="unsupported_parameter")
    cause = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"{name} cannot be {brief(problem['input'])}: {cause[:1].lower()}{cause[1:]}", name)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    """The engine checks what is in each."""
    is_one = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    return [value] if is_one else _as_list(value)


def _text_alone(content: Any) -> Any:
    if content is None or isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("give a string, or a list of text parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"it has a part of type {brief(part.get('type'))}, and only text is supported")
    return content


def _tool_choice(value: Any) -> Any:
    match value:
        case "none" | "auto" | "required" | {"type": "function", "function": {"name": str()}}:
            return value
    raise ValueError('give none, auto, required, or {"type": "function", "function": {"name": ...}}')


def _without_templates(variables: dict[str, Any]) -> dict[str, Any]:
    for name in ("chat_template", "tools"):
        if name in variables:
            raise ValueError(f"a request may set the template's variables, but not {name}")
    return variables


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # It pads the events, and does not change the answer.


Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]


class GenerationBody(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=limits.MAX_N)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Stop], BeforeValidator(_as_list)] = Field([], max_length=limits.MAX_STOPS)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, Any] | None = Field(None, max_length=limits.MAX_BIASES)
    response_format: dict[str, Any] = {"type": "text"}
    # Not OpenAI's:
    top_k: int | None = Field(None, ge=-1, le=2**30)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=100)
    min_tokens: int | None = Field(None, ge=0, le=2**30)
    ignore_eos: bool = False
    batch_invariant: bool | None = None
    return_token_ids: bool = False


class CompletionBody(GenerationBody):
    example = '{"prompt": "Once upon a"}'

    prompt: Annotated[list[Any], BeforeValidator(_prompts)] = Field(min_length=1, max_length=limits.MAX_CHOICES)
    max_tokens: int = Field(16, ge=0, le=2**30)
    echo: bool = False
    logprobs: TopCount | None = None
    # Not OpenAI's:
    add_special_tokens: bool = True
    skip_special_tokens: bool = True


class Function(Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class CalledFunction(BaseModel):
    name: str
    arguments: Any = "{}"


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Strict):
    """Other keys go to the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, AfterValidator(_text_alone)] = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=limits.MAX_TOOLS)
    audio: None = None
    function_call: None = None


class Conversation(Strict):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[Any, AfterValidator(_tool_choice)] = "auto"
    reasoning_effort: str | None = None
    # Not OpenAI's:
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(_without_templates)] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class ChatBody(GenerationBody, Conversation):
    example = '{"messages": [{"role": "user", "content": "Hello"}]}'

    max_tokens: int | None = Field(None, ge=1, le=2**30)
    max_completion_tokens: int | None = Field(None, ge=1, le=2**30)
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    parallel_tool_calls: bool = True


class TokenizeBody(Body, Conversation):
    example = '{"prompt": "Hello"}'

    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool | None = None  # By default a prompt gets them.


class DetokenizeBody(Body):
    example = '{"tokens": [1, 2, 3]}'

    tokens: list[int] = Field(fail_fast=True)
