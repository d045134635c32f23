"""Response templates, which tell transformers' parser where an output's reasoning, content and tool calls are.

Most tokenizers have none, so the form is recognised from the source of the chat template. The parser scans a partial
delimiter again at each token, so every repetition in a delimiter's pattern has a bound.
"""

# ruff: noqa: RUF001, RUF003 (DeepSeek's tokens have full-width bars)

from copy import deepcopy
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

Spec = dict[str, Any]

_GAP = r"\s{0,16}"
_NAME = r"(?P<name>[\w.:/-]{1,128})"
# Text that is interrupted by another field adds up, where by default its last piece would replace the rest.
_TEXT: Spec = {"repeats": True, "join": "", "content_args": {"strip": False}}


def _calls(name: str = "{name}", arguments: str = "{content}", **field: Any) -> Spec:
    """A field of tool calls. By default, the opening pattern captures the name and the body is the arguments' JSON."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"content": "json", "repeats": True, "transform": call, **field}


def _call_list(**field: Any) -> Spec:
    """A field whose body is a list of calls."""
    return _calls("{name}", "{arguments}", transform_each=True, repeats=False, **field)


def _tagged_calls(open_pattern: str, close: str | list[str], argument: str, **options: Any) -> Spec:
    """A field with one tag for each argument. The values are text, which the parser casts by the tool's schema."""
    options["tag_pattern"] = argument.replace("KEY", r'(?P<key>[^<>"]+)').replace("VALUE", "(?P<value>.*?)")
    return _calls(open_pattern=open_pattern, close=close, content="xml-inline", content_args=options)


class _Form(NamedTuple):
    markers: tuple[str, ...]  # A chat template of this form has all of them.
    tool_calls: Spec
    framing: str | None = None  # A pattern for what stands around the calls and is not content.


JSON_IN_TAGS = _calls("{content.name}", "{content.arguments}", open="<tool_call>", close="</tool_call>")

_PYTHON_CALLS = _call_list(open="<|tool_call_start|>", close="<|tool_call_end|>", content="python-call-list")
_PYTHON_TAG = r"<\|python_(?:tag|start|end)\|>"
_DEEPSEEK_FRAMING = "<｜tool▁calls▁(?:begin|end)｜>"
_HEADER_END = r"(?:[^<]|<\|constrain\|>){0,160}<\|message\|>"
_ANALYSIS = "<|channel|>analysis<|message|>"
_ANALYSIS_TO_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"

# The first form that matches wins.
_FORMS = [
    # gpt-oss: <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}, or to= before the channel
    _Form(
        ("<|channel|>", "<|message|>"),
        _calls(
            open_pattern=rf"(?:<\|channel\|>\w{{1,16}} to=functions\.{_NAME}| ?to=functions\.{_NAME} ?<\|channel\|>)"
            + _HEADER_END,
            close=["<|call|>", "<|end|>"],
        ),
        rf"<\|start\|>assistant|<\|end\|>|<\|channel\|>{_HEADER_END}",
    ),
    # Gemma 4: <|tool_call>call:f{a:<|"|>text<|"|>}<tool_call|>
    _Form(
        ("<|tool_call>call:",),
        _calls(
            open_pattern=rf"<\|tool_call>call:{_NAME}",
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        r"<\|tool_response>",
    ),
    # DeepSeek V3.2, V4: <｜DSML｜invoke name="f"><｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>...
    _Form(
        ("｜DSML｜",),
        _tagged_calls(
            f'<｜DSML｜ ?invoke name="{_NAME}">',
            ["</｜DSML｜invoke>", "</｜DSML｜ invoke>"],
            r'<｜DSML｜ ?parameter name="KEY" string="(?P<string>\w+)">VALUE</｜DSML｜ ?parameter>',
            # transformers 5.17 ignores this, and casts by the schema.
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        ),
        "</?｜DSML｜(?:function_|tool_| )calls>",
    ),
    # DeepSeek V3, R1: <｜tool▁call▁begin｜>function<｜tool▁sep｜>f ```json {"a": 1} ```<｜tool▁call▁end｜>
    _Form(
        ("<｜tool▁sep｜>", "```json"),
        _calls(
            open_pattern=f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}{_GAP}```json",
            close_pattern=f"```{_GAP}<｜tool▁call▁end｜>",
        ),
        _DEEPSEEK_FRAMING,
    ),
    # DeepSeek V3.1: <｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": 1}<｜tool▁call▁end｜>
    _Form(
        ("<｜tool▁sep｜>",),
        _calls(open_pattern=f"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>", close="<｜tool▁call▁end｜>"),
        _DEEPSEEK_FRAMING,
    ),
    # Kimi K2: <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>
    _Form(
        ("<|tool_call_argument_begin|>",),
        _calls(
            open_pattern=rf"<\|tool_call_begin\|>{_GAP}(?:functions\.)?{_NAME}:\d{{1,9}}{_GAP}"
            r"<\|tool_call_argument_begin\|>",
            close="<|tool_call_end|>",
        ),
        r"<\|tool_calls_section_(?:begin|end)\|>",
    ),
    # MiniMax M2: <minimax:tool_call><invoke name="f"><parameter name="a">1</parameter></invoke></minimax:tool_call>
    _Form(
        ("<minimax:tool_call>",),
        _tagged_calls(f'<invoke name="{_NAME}">', "</invoke>", '<parameter name="KEY">VALUE</parameter>'),
        "</?minimax:tool_call>",
    ),
    # GLM 4.5 and later: <tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
    _Form(
        ("<tool_call>", "<arg_key>"),
        _tagged_calls(
            f"<tool_call>{_GAP}{_NAME}", "</tool_call>", r"<arg_key>KEY</arg_key>\s*<arg_value>VALUE</arg_value>"
        ),
    ),
    # Qwen3.5, Qwen3-Coder, Nemotron 3: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
    _Form(
        ("<tool_call>", "<function=", "<parameter="),
        # Only one newline on each side is layout: a value may be indented code.
        _tagged_calls(
            f"<tool_call>{_GAP}<function={_NAME}>", "</tool_call>", r"<parameter=KEY>\n?VALUE\n?</parameter>"
        ),
    ),
    # Qwen2.5, Qwen3, SmolLM3, Hermes: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    _Form(("<tool_call>", '"name'), JSON_IN_TAGS),
    # Mistral since Small 3.2: [TOOL_CALLS]f[ARGS]{"a": 1}, where [CALL_ID] and an id may follow the name
    _Form(
        ("[TOOL_CALLS]", "[ARGS]"),
        _calls(
            open_pattern=rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w{{1,64}})?\[ARGS\]",
            close_pattern=r"(?=\[TOOL_CALLS\])",
        ),
    ),
    # Earlier Mistral: [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
    _Form(("[TOOL_CALLS]",), _call_list(open="[TOOL_CALLS]")),
    # Llama 3.1 to 4: {"name": "f", "parameters": {"a": 1}}, first in the output, after a python tag or after a call
    _Form(
        ('{"name": function name, "parameters"',),
        _calls(
            open_pattern=rf"(?:\A|{_PYTHON_TAG}|(?<=\}}\}};?)){_GAP}\{{{_GAP}"
            rf'(?:"type": ?"function",{_GAP})?"name": ?"{_NAME}",{_GAP}"parameters":',
            close_pattern=rf'\}}(?:{_GAP}(?:\Z|{_PYTHON_TAG})|;?(?={_GAP}\{{"(?:name|type)"))',
        ),
        _PYTHON_TAG,
    ),
    # LFM2: <|tool_call_start|>[f(a=1)]<|tool_call_end|>. Some of its templates only list the tools.
    _Form(("<|tool_call_start|>",), _PYTHON_CALLS),
    _Form(("<|im_start|>", "List of tools: "), _PYTHON_CALLS),
]

# A marker, and the text that opens and closes reasoning.
_REASONING = [
    ("<|channel|>analysis", _ANALYSIS, "<|end|>"),
    ("<|channel>", "<|channel>thought\n", "<channel|>"),
    ("[THINK]", "[THINK]", "[/THINK]"),
    ("<think>", "<think>", "</think>"),
    ("</think>", "<think>", "</think>"),
]

# A marker, and a pattern for what comes before an assistant's turn. Some turns go on from a tool's result, unheaded.
_TURNS = {
    "<|im_start|>": r"<\|im_start\|> ?assistant(?:\n|<\|im_sep\|>)",
    "<|im_assistant|>": r"<\|im_middle\|>",
    "<|start_header_id|>": r"<\|end_header_id\|>\n\n",
    "<|start|>": r"<\|start\|>assistant",
    "<|assistant|>": r"<\|assistant\|>",
    "<|turn>": r"<\|turn>model\n|<tool_response\|>|<turn\|>\n",
    "<｜Assistant｜>": "<｜Assistant｜>|<｜tool▁outputs?▁end｜>|</function_results>",
    "[/INST]": r"\[/INST\]|\[/TOOL_RESULTS\]",
    "]~b]": r"\]~b\]ai\n",
}
# Where no turn is found, the parser would read the whole prompt as output. This skips all but a <think> at its end.
_PROMPT_END = r"\A.*?(?=(?:<think>\s*)?\Z)"


def template_with(tool_calls: Spec | None = None, reasoning: Spec | None = None) -> Spec:
    """A template with these fields, for any chat template. The rest of the output is content."""
    fields = {"content": _TEXT, "reasoning_content": reasoning, "tool_calls": tool_calls}
    return {
        "start_anchor_pattern": _PROMPT_END,
        "fields": {name: deepcopy(field) for name, field in fields.items() if field},
    }


def response_template_of(tokenizer: Any) -> Spec | None:
    """The tokenizer's own response template, or one that fits its chat template. The caller may change it.

    None if the chat template has neither reasoning nor a form of tool calls that the installed parser can read.
    """
    if own := getattr(tokenizer, "response_template", None):
        return deepcopy(own)
    source = getattr(tokenizer, "chat_template", None) or ""
    if isinstance(source, dict):
        source = "\n".join(source.values())

    readable = (form for form in _FORMS if form.tool_calls["content"] in CONTENT_PARSERS)
    form = next((form for form in readable if all(marker in source for marker in form.markers)), None)
    reasoning = next(({"open": a, "close": b, **_TEXT} for marker, a, b in _REASONING if marker in source), None)
    if not form and not reasoning:
        return None

    template = template_with(form.tool_calls if form else None, reasoning)
    if form and form.framing:
        # The parser drops what closes the content, and then goes on with more content.
        template["fields"]["content"]["close_pattern"] = form.framing
    if turns := "|".join(pattern for marker, pattern in _TURNS.items() if marker in source):
        # DeepSeek and GLM switch reasoning off with a </think> that nothing opened.
        template["start_anchor_pattern"] = rf"\A.*(?:{turns})(?:\s*</think>)?|{_PROMPT_END}"
    return template


def reasoning_delimiters(template: Spec) -> tuple[str, str] | None:
    """The text that opens reasoning, and the text between its end and the answer. None unless both are literal."""
    fields = template["fields"]
    reasoning = fields.get("reasoning_content", {})
    opening, closing = reasoning.get("open"), reasoning.get("close")
    if opening == _ANALYSIS:
        return opening, _ANALYSIS_TO_FINAL
    answer_has_header = {"open", "open_pattern"} & fields.get("content", {}).keys()
    if isinstance(opening, str) and isinstance(closing, str) and not answer_has_header:
        return opening, closing
    return None
