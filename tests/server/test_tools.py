"""Tool calls and reasoning, as the `openai` package puts them together from a stream."""

import json
import shutil

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from serving import HELLO, serving
from support import byte_tokenizer

import lamina
from lamina.server.parsing import TemplateParser
from lamina.server.response_templates import JSON_IN_TAGS, template_with

CITIES = ["Oslo", "Zürich"]
WEATHER = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
NAMED = {"type": "function", "function": {"name": "weather"}}
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TIME = '{"name": "time", "arguments": {}}'
CALLS = [("weather", {"city": "Oslo"}), ("time", {})]
TEMPLATE = (
    '{% if tools %}{{ tools | tojson }} Call them as <tool_call>{"name": ...}</tool_call>{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments.city }}</tool_call>{% endfor %}"
    "<end>{% endfor %}<|im_start|>assistant\n{% if think %}<think>\n{% endif %}"
)


@pytest.fixture(scope="module", params=["text", "added tokens", "special tokens"])
def reasoner(request, llama, tmp_path_factory):
    """Its template is of Qwen3's kind. Families differ in what their delimiters are to the tokenizer."""
    folder = shutil.copytree(llama.folder, tmp_path_factory.mktemp("reasoner"), dirs_exist_ok=True)
    tokenizer = byte_tokenizer()
    if request.param != "text":
        delimiters = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        tokenizer.add_tokens(delimiters, special_tokens=request.param == "special tokens")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    with serving(lamina.load(folder)) as server:
        yield server


def answer(server, text=None, **fields):
    """The reasoning, the content, the calls and the finish reason, which must be the same whole and streamed."""
    results = []
    for stream in (False, True):
        if text is not None:
            server.will_say(text)
        response = server.chat(stream=stream, **{"seed": 0, "max_tokens": 400} | fields)
        if stream:
            state = ChatCompletionStreamState()
            for chunk in response:
                state.handle_chunk(chunk)
            response = state.current_completion_snapshot
        (choice,) = response.choices
        message = choice.message
        calls = message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        results.append((getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason))
    assert results[0] == results[1]
    return results[0]


def test_reasoning_content_and_calls_come_apart(reasoner):
    text = f"<think>\nHm, so.\n</think>\n\nWait.\n<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>{TIME}</tool_call>"
    assert answer(reasoner, text, tools=TOOLS) == ("Hm, so.", "Wait.", CALLS, "tool_calls")
    assert answer(reasoner, text, tools=TOOLS, parallel_tool_calls=False)[2] == CALLS[:1]


def test_reasoning_streams_before_it_ends(reasoner):
    reasoner.will_say("abc</think>d")
    chunks = reasoner.chat(stream=True, extra_body={"chat_template_kwargs": {"think": True}})
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
    assert [delta["reasoning_content"] for delta in deltas if "reasoning_content" in delta] == list("abc")
    assert "".join(delta.get("content", "") for delta in deltas) == "d"


def test_a_malformed_call_stays_in_the_content(reasoner):
    _, content, calls, reason = answer(reasoner, "So <tool_call>{oops</tool_call> then", tools=TOOLS)
    assert (calls, reason) == ([], "stop")
    assert content.replace("<tool_call>", "").replace("</tool_call>", "") == "So {oops then"


@pytest.mark.parametrize("is_begun", [False, True])
def test_a_model_may_reason_before_a_constrained_answer(reasoner, is_begun):
    thoughts = ("" if is_begun else "<think>") + "Hm {\n</think>\n\n"
    variables = {"extra_body": {"chat_template_kwargs": {"think": is_begun}}}
    forced = answer(reasoner, f"{thoughts}{OSLO}\n{TIME}", tools=TOOLS, tool_choice="required", **variables)
    assert forced == ("Hm {", "", CALLS, "tool_calls")
    as_json = answer(reasoner, thoughts + '{"a": 1}', response_format={"type": "json_object"}, **variables)
    assert as_json == ("Hm {", '{"a": 1}', [], "stop")


@pytest.mark.parametrize("thoughts", ["", "<think>Hm.</think>\n\n"])
def test_strict_tools_fit_their_schemas_but_need_not_be_called(reasoner, thoughts):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
    reasoning = "Hm." if thoughts else ""
    assert answer(reasoner, f"{thoughts}No <need>.", tools=tools) == (reasoning, "No <need>.", [], "stop")
    text = f"{thoughts}So <tool_call>\n{OSLO}\n</tool_call>\n<tool_call>{TIME}</tool_call>"
    assert answer(reasoner, text, tools=tools) == (reasoning, "So", CALLS, "tool_calls")
    assert answer(reasoner, text, tools=tools, parallel_tool_calls=False)[2] == CALLS[:1]
    assert answer(reasoner, text.replace("Oslo", "Osaa"), tools=tools)[2] == CALLS


def test_a_continued_message_keeps_its_leading_space(server, reasoner):
    messages = [*HELLO, {"role": "assistant", "content": "Red,"}]
    for own in (server, reasoner):
        assert answer(own, " blue", messages=messages, tools=TOOLS)[1] == " blue"


def test_earlier_calls_reach_the_template_as_objects(reasoner):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    tokens = reasoner.json("/tokenize", {"messages": HELLO + turns, "tools": TOOLS})["tokens"]
    assert "<tool_call>Oslo</tool_call><end><|im_start|>tool\nRain" in reasoner.engine.tokenizer.decode(tokens)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_model_makes_the_call_that_it_must(server, seed):
    _, content, [(name, arguments)], reason = answer(server, tools=TOOLS, tool_choice=NAMED, seed=seed)
    assert (content, name, reason) == ("", "weather", "tool_calls")
    assert arguments in [{"city": city} for city in CITIES]
    _, _, [call], _ = answer(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=seed)
    assert call in [("time", {}), *(("weather", {"city": city}) for city in CITIES)]


def test_a_forced_call_that_is_cut_off_says_so(server):
    assert server.chat(tools=TOOLS, tool_choice=NAMED, max_tokens=40).choices[0].finish_reason == "length"
    assert answer(server, tools=TOOLS, tool_choice=NAMED, stop=",") == ("", '{"name": "weather"', [], "stop")


def test_a_template_without_tools_gets_them_as_text(server):
    assert answer(server, f"<tool_call>{OSLO}</tool_call>", tools=TOOLS) == ("", "", CALLS[:1], "tool_calls")
    for choice, is_told in [("auto", True), ("none", False)]:
        tokens = server.json("/tokenize", {"messages": HELLO, "tools": TOOLS, "tool_choice": choice})["tokens"]
        assert ("Zürich" in server.engine.tokenizer.decode(tokens)) == is_told


def test_calls_in_an_unknown_form_must_be_required(llama):
    engine = lamina.load(llama.folder)
    engine.tokenizer.chat_template = "{{ tools }}" + engine.tokenizer.chat_template
    with serving(engine) as server:
        with pytest.raises(openai.BadRequestError, match='use tool_choice "required"'):
            server.chat(tools=TOOLS)
        assert answer(server, OSLO, tools=TOOLS, tool_choice="required")[2] == CALLS[:1]


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", OSLO, "{", "<", "a", " ", "\n", "[1]", '{"name": 1}']


@given(st.lists(st.sampled_from(PIECES), max_size=10), st.integers(1, 9), st.sampled_from(["stop", "length"]))
def test_any_text_parses_alike_however_it_is_cut(pieces, size, reason):
    template = template_with(reasoning={"open": "<think>", "close": "</think>"}, tool_calls=JSON_IN_TAGS)

    def parsed(texts):
        parser = TemplateParser(template, "", TOOLS, [])
        parts = [*(parser.feed(text, None) for text in texts), parser.feed("", reason)]
        calls = [call["function"] for part in parts for call in part.tool_calls]
        return "".join(part.content for part in parts), "".join(part.reasoning_content for part in parts), calls

    text = "".join(pieces)
    assert parsed([text]) == parsed([text[start : start + size] for start in range(0, len(text), size)])
