"""Every public name, option and flag of a release keeps working. Later versions may only add to them.

`fixtures/interface-COMMIT.json` is `describe_interface()` as it ran on that release. Never edit one.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

import lamina
from lamina.cli.commands import COMMANDS
from lamina.cli.parser import Parser
from lamina.config import Settings
from lamina.engine.options import ALIASES, Options

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("interface-*.json"))
ENGINE_METHODS = ["generate", "chat", "stream", "logits"]


def describe_signature(function):
    return [
        {"name": name, "kind": parameter.kind.name}
        | ({} if parameter.default is parameter.empty else {"default": repr(parameter.default)})
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def named_values(schema):
    """The strings that a JSON schema lists as allowed, at any depth."""
    if isinstance(schema, list):
        return {value for part in schema for value in named_values(part)}
    if not isinstance(schema, dict):
        return set()
    own = {*schema.get("enum", []), *([schema["const"]] if "const" in schema else [])}
    return own | named_values(list(schema.values()))


def describe_fields(model):
    schemas = model.model_json_schema()["properties"]
    return {
        name: {"default": json.loads(json.dumps(field.default)), "choices": sorted(named_values(schemas[name]))}
        for name, field in model.model_fields.items()
    }


def describe_flags(command):
    parser = Parser(command, None, "")
    importlib.import_module(f"lamina.cli.{command}").add_flags(parser)
    return {
        spelling: {"action": type(action).__name__, "nargs": action.nargs, "required": action.required}
        for action in parser._actions
        for spelling in action.option_strings or [action.metavar or action.dest]
    }


def describe_interface():
    callables = {name: getattr(lamina, name) for name in lamina.__all__ if name != "LaminaError"}
    callables |= {f"Engine.{name}": getattr(lamina.Engine, name) for name in ENGINE_METHODS}
    stats = inspect.signature(lamina.Engine.stats.fget, eval_str=True).return_annotation
    return {
        "names": lamina.__all__,
        "signatures": {name: describe_signature(function) for name, function in callables.items()},
        "engine_members": [name for name in dir(lamina.Engine) if not name.startswith("_")],
        "stats": [field.name for field in dataclasses.fields(stats)],
        "settings": describe_fields(Settings),
        "options": describe_fields(Options),
        "option_aliases": ALIASES,
        "flags": {command: describe_flags(command) for command in COMMANDS},
    }


@pytest.fixture(scope="module")
def current():
    return describe_interface()


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


@pytest.mark.parametrize("part", ["names", "engine_members", "stats"])
def test_names_remain(released, current, part):
    assert set(released[part]) <= set(current[part])


def test_released_calls_bind_as_they_did(released, current):
    for name, parameters in released["signatures"].items():
        now = current["signatures"][name]
        positional = [parameter for parameter in parameters if parameter["kind"] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(positional)] == positional, name
        assert all(parameter in now for parameter in parameters), name
        assert all("default" in parameter for parameter in now if parameter not in parameters), name


@pytest.mark.parametrize("part", ["settings", "options"])
def test_arguments_keep_their_defaults_and_choices(released, current, part):
    for name, field in released[part].items():
        assert current[part][name]["default"] == field["default"], name
        assert set(field["choices"]) <= set(current[part][name]["choices"]), name


def test_flags_keep_their_spelling_and_their_kind(released, current):
    for command, flags in released["flags"].items():
        assert flags.items() <= current["flags"][command].items(), command
        added = current["flags"][command].keys() - flags.keys()
        assert not any(current["flags"][command][flag]["required"] for flag in added), command


def test_a_program_may_spell_out_every_argument(released, llama):
    settings, options = (
        {name: field["default"] for name, field in released[p].items()} for p in ("settings", "options")
    )
    engine = lamina.load(llama.folder, **settings)
    options["max_new_tokens"] = 3
    [expected] = engine.generate("Hello", max_new_tokens=3)
    assert engine.generate("Hello", **options) == [expected]
    del options["assistant_model"]  # An argument of the call alone.
    config = lamina.GenerationConfig(**options)
    assert engine.generate("Hello", config) == [expected]
    for alias, name in released["option_aliases"].items():
        assert getattr(config, alias) == options[name]
        assert engine.generate("Hello", max_new_tokens=3, **{alias: options[name]}) == [expected]


@pytest.mark.parametrize("quant", ["none", "int8", "fp8", "nvfp4"])
def test_released_weight_formats_load(llama, quant):
    assert len(lamina.load(llama.folder, quant=quant).generate([[1, 2]], max_new_tokens=2)[0].token_ids) == 2
