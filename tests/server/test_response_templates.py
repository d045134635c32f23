# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import json
from types import SimpleNamespace

import pytest
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from lamina.server.response_templates import JSON_IN_TAGS, reasoning_delimiters, response_template_of, template_with

TYPES = {"code": "string", "n": "integer", "zip": "string", "opts": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("run", "set-up")]

CODE, OPTS = '  x["a"] < {1}\n', '{"a": [1, true], "b": {"c": "d"}}'
FIRST, SECOND = json.dumps({"code": CODE, "n": 3}), f'{{"zip": "123", "opts": {OPTS}}}'
CALLS = [("run", json.loads(FIRST)), ("set-up", json.loads(SECOND))]
OBJECTS = f'{{"name": "run", "arguments": {FIRST}}}', f'{{"name": "set-up", "arguments": {SECOND}}}'

# Read as output, this would leave reasoning open or fail as a call.
HISTORY = "Use <tool_call>{name}</tool_call> or [TOOL_CALLS] after <think> or [THINK]."
CHATML = "<|im_start|>assistant\n"
LLAMA = '<|start_header_id|> {"name": function name, "parameters"'
LLAMA_TURN = "<|start_header_id|>assistant<|end_header_id|>\n\n"
HARMONY = "<|start|>assistant<|channel|>analysis<|message|>"
GEMMA = "<|turn> <|channel> <|tool_call>call:"
DEEPSEEK = "<｜Assistant｜> <｜tool▁sep｜> </think>"
DSML = "<｜Assistant｜> ｜DSML｜ <think>"


def both(call):
    return call.replace("NAME", "run").replace("ARGS_", FIRST) + call.replace("NAME", "set-up").replace("ARGS_", SECOND)


def tagged(call, argument):
    arguments = {"run": [("code", CODE), ("n", "3")], "set-up": [("zip", "123"), ("opts", OPTS)]}
    return "".join(
        call.format(name, "".join(argument.format(k, v, json.dumps(TYPES[k] == "string")) for k, v in pairs))
        for name, pairs in arguments.items()
    )


def dsml(block, gap=""):
    invoke, parameter = f"｜DSML｜{gap}invoke", f"｜DSML｜{gap}parameter"
    calls = tagged(
        f'<{invoke} name="{{}}">\n{{}}</{invoke}>\n', f'<{parameter} name="{{0}}" string="{{2}}">{{1}}</{parameter}>\n'
    )
    return f"Hm.</think>Sure.\n\n<｜DSML｜{gap}{block}>\n{calls}</｜DSML｜{gap}{block}>"


FULL, UNREASONED, ANSWER = ("Hm.", "Sure.", CALLS), ("", "Sure.", CALLS), ("", "Sure.", [])

# The markers, the prompt's end, the output, and its reasoning, content and calls.
CASES = {
    "json in tags": (
        r"<|im_start|> <think> <tool_call>{\"name\"",
        CHATML,
        "<think>\nHm.\n</think>\n\nSure." + "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in OBJECTS),
        FULL,
    ),
    "function tags": (
        '<|im_start|> <think> <tool_call> <function= <parameter= "name"',
        CHATML + "<think>\n",
        "Hm.\n</think>\n\nSure.\n"
        + tagged("\n<tool_call>\n<function={}>\n{}</function>\n</tool_call>", "<parameter={}>\n{}\n</parameter>\n"),
        FULL,
    ),
    "reasoning switched off": ("<|im_start|> <think>", CHATML + "<think>\n\n</think>\n\n", "Sure.", ANSWER),
    "reasoning begun in the prompt": ("<|im_start|> <think>", CHATML + "<think>H", "m.", ("Hm.", "", [])),
    "unknown turns": ("<think>", "Bot: ", "Sure.", ANSWER),
    "unknown turns, reasoning opened": ("<think>", "Bot: <think>\n", "Hm.</think>Sure.", ("Hm.", "Sure.", [])),
    "harmony answer": (
        HARMONY,
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Sure.",
        ("Hm.", "Sure.", []),
    ),
    "harmony calls": (
        HARMONY,
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Sure.<|end|>"
        f"<|start|>assistant to=functions.run<|channel|>commentary json<|message|>{FIRST}<|call|>"
        f"<|start|>assistant<|channel|>commentary to=functions.set-up <|constrain|>json<|message|>{SECOND}",
        FULL,
    ),
    "harmony without a channel": (HARMONY, "<|start|>assistant", "Sure.", ANSWER),
    "gemma": (
        GEMMA,
        "<|turn>model\n",
        f'<|channel>thought\nHm.\n<channel|>Sure.<|tool_call>call:run{{code:<|"|>{CODE}<|"|>,n:3}}<tool_call|>'
        '<|tool_call>call:set-up{opts:{a:[1,true],b:{c:<|"|>d<|"|>}},zip:<|"|>123<|"|>}<tool_call|><|tool_response>',
        FULL,
    ),
    "gemma after a result": (
        GEMMA,
        "<|turn>model\n<|tool_call>call:run{}<tool_call|><|tool_response>1<tool_response|><|channel>thought\n",
        "Hm.<channel|>Sure.",
        ("Hm.", "Sure.", []),
    ),
    "llama": (LLAMA, LLAMA_TURN, f'{{"name": "set-up", "parameters": {SECOND}}}\n', ("", "", CALLS[1:])),
    "llama with its tag": (
        LLAMA,
        LLAMA_TURN,
        f'<|python_tag|>{{"type": "function", "name": "run", "parameters": {FIRST}}}',
        ("", "", CALLS[:1]),
    ),
    "llama with two calls": (LLAMA, LLAMA_TURN, both('{"name": "NAME", "parameters": ARGS_}; ')[:-2], ("", "", CALLS)),
    "llama 4": (
        '{"name": function name, "parameters"',
        "<|header_start|>assistant<|header_end|>\n\n",
        "<|python_start|>Sure.<|python_end|>" + both('{"name": "NAME", "parameters": ARGS_}'),
        UNREASONED,
    ),
    "mistral list": ("[/INST] [TOOL_CALLS]", "[/INST]", f"Sure.[TOOL_CALLS] [{', '.join(OBJECTS)}]", UNREASONED),
    "mistral args": (
        "[/INST] [TOOL_CALLS] [ARGS] [THINK]",
        "[/INST]",
        "[THINK]Hm.[/THINK]Sure." + both("[TOOL_CALLS]NAME[ARGS]ARGS_"),
        FULL,
    ),
    "mistral ids, after a result": (
        "[/INST] [TOOL_CALLS] [ARGS]",
        "[/INST][TOOL_CALLS]run[ARGS]{}</s>[TOOL_RESULTS]1[/TOOL_RESULTS]",
        "Sure." + both("[TOOL_CALLS]NAME[CALL_ID]abcdefgh1[ARGS]ARGS_"),
        UNREASONED,
    ),
    "deepseek r1": (
        DEEPSEEK + " ```json",
        "<｜Assistant｜><think>\n",
        "Hm.</think>Sure.<｜tool▁calls▁begin｜>"
        + both("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGS_\n```<｜tool▁call▁end｜>\n")
        + "<｜tool▁calls▁end｜>",
        FULL,
    ),
    "deepseek v3.1": (
        DEEPSEEK,
        "<｜Assistant｜></think>",
        "Sure.<｜tool▁calls▁begin｜>"
        + both("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGS_<｜tool▁call▁end｜>")
        + "<｜tool▁calls▁end｜>",
        UNREASONED,
    ),
    "deepseek after a result": (DEEPSEEK, "<｜Assistant｜>Wait.<｜tool▁output▁end｜>", "Sure.", ANSWER),
    "deepseek v3.2": (DSML, "<｜Assistant｜>Wait.</function_results>\n\n<think>", dsml("function_calls"), FULL),
    "deepseek v4": (DSML, "<｜Assistant｜><think>", dsml("tool_calls"), FULL),
    "deepseek v4.1": (DSML, "<｜Assistant｜><think>", dsml("calls", " "), FULL),
    "glm": (
        "<|assistant|> <think> <tool_call> <arg_key>",
        "<|assistant|><think>",
        "Hm.</think>Sure." + tagged("<tool_call>{}{}</tool_call>", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>"),
        FULL,
    ),
    "kimi": (
        "<|im_assistant|> <think> <|tool_call_argument_begin|>",
        "<|im_assistant|>assistant<|im_middle|>",
        "<think>Hm.</think>Sure.<|tool_calls_section_begin|>"
        + both("<|tool_call_begin|>functions.NAME:10<|tool_call_argument_begin|>ARGS_<|tool_call_end|>")
        + "<|tool_calls_section_end|>",
        FULL,
    ),
    "minimax": (
        "]~b] <think> <minimax:tool_call>",
        "]~b]ai\n<think>\n",
        "Hm.\n</think>\n\nSure.<minimax:tool_call>\n"
        + tagged('<invoke name="{}">\n{}</invoke>\n', '<parameter name="{}">{}</parameter>\n')
        + "</minimax:tool_call>",
        FULL,
    ),
}
if "python-call-list" in CONTENT_PARSERS:
    CASES["lfm2"] = (
        "<|im_start|> List of tools: ",
        CHATML,
        f"<|tool_call_start|>[run(code={CODE!r}, n=3), set-up(zip='123', opts={OPTS})]<|tool_call_end|>Sure.",
        UNREASONED,
    )


def template_of(source):
    return response_template_of(SimpleNamespace(chat_template=source))


def parse(template, prompt, pieces):
    parser = ResponseParser(template, prefix=prompt, tools=TOOLS)
    events = parser.initial_events + [event for piece in pieces for event in parser.feed(piece)] + parser.finalize()[1]
    text, calls = {"reasoning_content": "", "content": ""}, []
    for event in events:
        if event["type"] == "region_chunk" and event["field"] in text:
            text[event["field"]] += event["text"]
        elif event["type"] == "region_close" and event["field"] == "tool_calls":
            calls += event["value"] if isinstance(event["value"], list) else [event["value"]]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return text["reasoning_content"].strip(), text["content"].strip(), calls


@pytest.mark.parametrize("case", CASES)
def test_output_parses_whole_and_by_character(case):
    source, prompt, output, expected = CASES[case]
    for pieces in [output], output:
        assert parse(template_of(source), HISTORY + prompt, pieces) == expected


@pytest.mark.parametrize(
    "output", ['{"name": "Ada", "age": 36}', 'Send {"name": "run", "parameters": {}} to it.', '{"name": "ru']
)
def test_llama_keeps_other_json_as_content(output):
    for pieces in [output], output:
        assert parse(template_of(LLAMA), LLAMA_TURN, pieces) == ("", output, [])


@pytest.mark.parametrize("source", [None, "", "<|im_start|>assistant", "[INST] [/INST]", {"default": "<|assistant|>"}])
def test_plain_chat_template_has_none(source):
    assert template_of(source) is None


def test_own_template_wins():
    own = {"start_anchor": "Bot:", "fields": {"content": {}}}
    assert response_template_of(SimpleNamespace(response_template=own, chat_template="<think>")) == own


def test_named_templates_are_all_read():
    template = template_of({"default": "<|im_start|>", "tool_use": '<tool_call>{"name"'})
    assert template["fields"]["tool_calls"] == JSON_IN_TAGS


def test_calls_that_the_parser_cannot_read_are_left_out(monkeypatch):
    monkeypatch.delitem(CONTENT_PARSERS, "python-call-list", raising=False)
    assert template_of("<|tool_call_start|>") is None
    assert set(template_of("<|tool_call_start|> <think>")["fields"]) == {"content", "reasoning_content"}


def test_a_changed_template_leaves_the_next_alone():
    template_of(HARMONY)["fields"]["tool_calls"].clear()
    assert template_of(HARMONY)["fields"]["tool_calls"]


def test_template_with_skips_any_prompt():
    output = f"Sure.<tool_call>{OBJECTS[0]}</tool_call>"
    assert parse(template_with(JSON_IN_TAGS), HISTORY, output) == ("", "Sure.", CALLS[:1])


@pytest.mark.parametrize("source", ["<think>", "[THINK]", GEMMA, HARMONY])
def test_delimiters_frame_reasoning(source):
    template = template_of(source)
    opening, between = reasoning_delimiters(template)
    assert parse(template, "", f"{opening}Hm.{between}{OPTS}") == ("Hm.", OPTS, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"content": {}},
        {"content": {}, "reasoning_content": {"open_pattern": "<r+>", "close": "</r>"}},
        {"content": {"open": "<a>"}, "reasoning_content": {"open": "<r>", "close": "</r>"}},
    ],
)
def test_no_delimiters_unless_literal(fields):
    assert reasoning_delimiters({"fields": fields}) is None
