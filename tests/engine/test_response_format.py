"""A random model, which by itself writes noise, is held to each kind of `response_format`."""

import json
import re

import pytest

import lamina

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "size": {"enum": [1, 22]}, "ok": {"type": "boolean"}},
    "required": ["name", "size", "ok"],
    "additionalProperties": False,
}
WAYS = [
    {},
    {"do_sample": True, "num_return_sequences": 6, "seed": 0},
    {"num_beams": 3},
    {"prompt_lookup_num_tokens": 3},
]


@pytest.fixture(scope="module")
def engine(llama):
    return lamina.load(llama.folder)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_json_schema(engine, way):
    response_format = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
    for done in engine.generate('{"name": "a", "size": 5}', response_format=response_format, max_new_tokens=400, **way):
        thing = json.loads(done.text)
        assert (list(thing), done.finish_reason) == (["name", "size", "ok"], "stop")
        assert len(thing["name"]) <= 5
        assert thing["size"] in (1, 22)


def test_any_json_object(engine):
    closing = dict.fromkeys(engine.tokenizer.encode('"}]'), 4)
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 8, "logit_bias": closing, "max_new_tokens": 900}
    for done in engine.generate("abc", response_format={"type": "json_object"}, **options):
        assert isinstance(json.loads(done.text), dict)


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize(
    ("response_format", "pattern"),
    [
        ({"type": "regex", "regex": "[0-9]{3}-(é|你){2}"}, "[0-9]{3}-(é|你){2}"),
        ({"type": "grammar", "grammar": 'start: WORD "+" WORD\nWORD: "yes" | "no"'}, r"(yes|no)\+(yes|no)"),
        ({"type": "grammar", "grammar": 'root ::= ("a" | "b") [x-z]'}, "[ab][x-z]"),
    ],
    ids=["regex", "Lark", "GBNF"],
)
def test_regular_expressions_and_grammars(engine, response_format, pattern, way):
    for done in engine.generate(["abc", "de"], response_format=response_format, **way):
        assert re.fullmatch(pattern, done.text)


def test_a_stream_is_constrained_too(engine):
    stream = engine.stream([{"role": "user", "content": "Hi"}], response_format={"type": "regex", "regex": "(ab){3}"})
    assert "".join(stream) == "ababab"


@pytest.mark.parametrize(
    "response_format",
    [
        "json",
        {"type": "yaml"},
        {"type": "regex", "regex": "(a"},
        {"type": "grammar", "grammar": "start: missing"},
        {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}},
        {"type": "json_schema", "json_schema": {"schema": {"const": {1, 2}}}},
        {"type": "json_schema", "json_schema": SCHEMA},
    ],
    ids=str,
)
def test_a_wrong_format_is_refused_quietly(engine, capfd, response_format):
    with pytest.raises(lamina.LaminaError, match="response_format"):
        engine.generate("abc", response_format=response_format)
    assert not capfd.readouterr().err
