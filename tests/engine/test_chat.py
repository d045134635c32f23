"""Chat templates: where they are found, what reaches them, and which token ends a turn."""

import json
import shutil

import pytest
from families import edit_config
from support import forcing

import lamina

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool | tojson }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% if enable_thinking is false %}(brief){% endif %}{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def engine(folder):
    return lamina.load(folder)


def prompt_of(engine, messages, **options):
    seen = []
    engine.chat(messages, max_new_tokens=1, logits_processor=lambda ids, scores: seen.append(ids) or scores, **options)
    return engine.tokenizer.decode(seen[0][0])


def weather(city: str):
    """Tells the weather.

    Args:
        city: Where
    """


@pytest.mark.parametrize("tool", [{"type": "function", "function": {"name": "weather"}}, weather])
def test_tools_reach_the_template(engine, tool):
    expected = engine.tokenizer.apply_chat_template(HI, tools=[tool], tokenize=False, add_generation_prompt=True)
    assert "weather" in expected
    assert prompt_of(engine, HI, tools=[tool]) == expected


def test_variables_reach_the_template(engine):
    expected = "user: Hi<end>assistant: (brief)"
    assert prompt_of(engine, HI, chat_template_kwargs={"enable_thinking": False}) == expected
    assert prompt_of(engine, HI, enable_thinking=False) == expected


def test_a_tool_calls_arguments_may_be_json_text(engine):
    for arguments in ({"city": "Oslo"}, '{"city": "Oslo"}'):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        prompt = prompt_of(engine, [*HI, call, {"role": "tool", "content": "Rain"}])
        assert prompt == 'user: Hi<end>assistant: {"city": "Oslo"}<end>tool: Rain<end>assistant: '


@pytest.mark.parametrize("content", ["Hi", [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]])
@pytest.mark.parametrize("body", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_content_is_a_string_or_parts_whichever_the_template_takes(folder, content, body):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}<" + body + ">{% endfor %}")
    assert prompt_of(lamina.load(folder), [{"role": "user", "content": content}]) == "<Hi>"


def test_data_and_a_parts_other_keys_reach_the_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content[0].lang }} {{ messages[1].content.degrees }}")
    question = {"role": "user", "content": [{"type": "text", "text": "Hi", "lang": "no"}]}
    result = {"role": "tool", "content": {"type": "weather", "degrees": 3}}
    assert prompt_of(lamina.load(folder), [question, result]) == "no 3"


@pytest.mark.parametrize("name", ["n", "user", "m"])
def test_a_word_in_the_template_is_not_a_variable(folder, name):
    template = "{% for m in messages %}{% generation %}{{ '<|start|>user\\n' }}{% endgeneration %}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(lamina.LaminaError, match=f"unknown option {name}"):
        lamina.load(folder).chat(HI, **{name: 3})


def test_the_assistants_last_message_goes_on(engine):
    messages = [*HI, {"role": "assistant", "content": "The colours are red,"}]
    assert prompt_of(engine, messages) == "user: Hi<end>assistant: The colours are red,"
    assert prompt_of(engine, messages, continue_final_message=False).endswith("red,<end>assistant: ")


def test_a_list_of_conversations_gives_a_list(engine):
    conversations = [HI, [{"role": "system", "content": "Be brief"}, *HI]]
    assert engine.chat(conversations, max_new_tokens=6) == [engine.chat(own, max_new_tokens=6) for own in conversations]


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.json", "processor_config.json"])
def test_the_template_is_found_in_any_of_its_files(folder, file):
    (folder / "chat_template.jinja").unlink()
    path = folder / file
    fields = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(fields | {"chat_template": TEMPLATE}))
    assert prompt_of(lamina.load(folder), HI, enable_thinking=False) == "user: Hi<end>assistant: (brief)"


def test_a_template_of_its_own_serves_tools(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | length }} tools")
    engine = lamina.load(folder)
    assert prompt_of(engine, HI, tools=[weather]) == "1 tools"
    assert prompt_of(engine, HI) == "user: Hi<end>assistant: "


@pytest.mark.parametrize("end", [7, 8, 256], ids=["config", "generation config", "tokenizer"])
def test_a_turn_ends_whichever_file_names_its_end_token(folder, end):
    edit_config(folder, eos_token_id=7)
    (folder / "generation_config.json").write_text('{"eos_token_id": [8]}')
    done = lamina.load(folder).chat(HI, **forcing([1, end, 2]))
    assert (done.token_ids, done.finish_reason) == ([1, end], "stop")


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "messages must be a list like"),
        ([{"content": "Hi"}], {}, "messages must be a list like"),
        ([{"role": "user"}], {}, "message 1 has no content"),
        ([{"role": "user", "content": 5}], {}, "is a int"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "only text"),
        (HI, {"tools": [weather]}, "no place for tools"),
        (HI, {"enable_thinking": False}, "unknown option enable_thinking; .* chat template has this variable"),
        (HI, {"chat_template_kwargs": {"tokenize": True}}, "cannot have tokenize"),
    ],
)
def test_what_cannot_reach_the_template_is_refused(llama, messages, options, message):
    with pytest.raises(lamina.LaminaError, match=message):
        lamina.load(llama.folder).chat(messages, **options)
