"""The flags that commands share, made from `Settings` and `Options` so that the three never drift apart."""

import argparse
import json
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from lamina.cli.parser import Parser, comma_list, whole_number
from lamina.config import WEIGHT_FORMATS, Settings
from lamina.engine.options import ALIASES, Options, SamplingParams, ShapeOptions
from lamina.errors import UsageError
from lamina.utils.files.prompts import Prompt, read_prompts

Flags = dict[str, Any]
SWEPT_SETTINGS = ("mode", "dtype", "kv_dtype", "quant")
OTHER_NAMES = ALIASES | {"parallel_strategy": "parallel"}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not JSON") from None


def _kv_dtype(text: str) -> Any:
    """A name, or a mapping by layer: `0=float16,default=fp8`, or the same as JSON."""
    text = text.strip().lower()
    if text.startswith("{"):
        return _json(text)
    if "=" not in text:
        return text
    return {layer.strip(): name.strip() for layer, _, name in (part.partition("=") for part in text.split(","))}


def _quant(text: str) -> str:
    """A format's name in any letter case, or a path as it is."""
    return text.lower() if text.lower() in ("none", *WEIGHT_FORMATS) else text


def _token_ids(text: str) -> list[int]:
    return comma_list(whole_number(0))(text)


SPECIAL: dict[str, dict[str, Any]] = {
    "device": {"metavar": "auto|cpu|cuda|cuda:N"},
    "quant": {"type": _quant, "metavar": "none|int8|fp8|nvfp4|FILE"},
    "kv_dtype": {"type": _kv_dtype, "metavar": "NAME"},
    "eos_token_id": {"type": _token_ids, "action": "extend", "metavar": "ID,..."},
    "stop_strings": {"action": "append", "metavar": "TEXT"},
    "bad_words_ids": {"type": _json, "metavar": "[[ID,...],...]"},
    "valid_sequence_lengths": {"type": _token_ids, "metavar": "N,..."},
    "early_stopping": {"nargs": "?", "const": True, "metavar": "never"},
    "assistant_model": {"metavar": "MODEL"},
}


def add_model_flags(parser: Parser, swept: bool = False, positional: bool = True) -> None:
    """With `swept`, modes and formats take comma lists."""
    group = parser.add_argument_group("model" + f" (lists are swept: {', '.join(SWEPT_SETTINGS)})" * swept)
    if positional:
        group.add_argument("positional_model", nargs="?", default=None, metavar="MODEL", help="a hub id or a folder")
    group.add_argument("--model", "--model-name", "--model-name-or-path", metavar="MODEL", help="the same, as a flag")
    lists: dict[str, Callable[[str], Any]] = dict.fromkeys(SWEPT_SETTINGS, comma_list(str.lower))
    lists["quant"] = comma_list(_quant)
    lists["kv_dtype"] = lambda text: [_kv_dtype(text)] if {"=", "{"} & {*text} else comma_list(str.lower)(text)
    _add_fields(group, Settings, lists if swept else {})


def add_option_flags(parser: Parser, without: Collection[str] = ()) -> None:
    _add_fields(parser.add_argument_group("decoding"), SamplingParams, {}, without)
    _add_fields(parser.add_argument_group("static shapes"), ShapeOptions, {}, without)


def add_prompt_flags(parser: Parser, several: bool = False) -> argparse._ArgumentGroup:
    """With `several`, one --prompt takes several texts, as in optimum-habana."""
    group = parser.add_argument_group("prompts")
    how: dict[str, Any] = {"action": "extend", "nargs": "+"} if several else {"action": "append"}
    group.add_argument("--prompt", metavar="TEXT", help="may be repeated", **how)
    group.add_argument("--prompts-file", type=Path, metavar="FILE", help="lines of text, JSON Lines or CSV")
    group.add_argument("--column-name", metavar="NAME", help="the file's column; by default, prompt or text")
    return group


def add_text_flags(parser: Parser) -> None:
    group = parser.add_argument_group("text")
    group.add_argument("--text", type=Path, required=True, metavar="FILE", help="text like the model's real input")
    group.add_argument("--context", type=whole_number(2), metavar="N", help="tokens in each piece (default: 512)")
    group.add_argument("--max-tokens", type=whole_number(2), metavar="N", help="of the text (default: 16384)")


def text_limits(flags: Flags) -> tuple[int, int]:
    return flags.get("context", 512), flags.get("max_tokens", 16384)


def model_of(flags: Flags) -> str:
    names = {flags[name] for name in ("positional_model", "model") if flags.get(name) is not None}
    if len(names) != 1:
        raise UsageError("give one model: a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder")
    return names.pop()


def input_files(flags: Flags) -> list[Path | None]:
    """What a command that sweeps reads, and so must not write."""
    named = map(flags.get, ("text", "prompts_file", "config_file", "against", "replay_file_path"))
    recipes = [name for name in flags.get("quant", []) if name not in ("none", *WEIGHT_FORMATS)]
    folder = Path(model_of(flags))
    own = [folder / f"{name}.json" for name in ("config", "generation_config", "tokenizer", "tokenizer_config")]
    return [*named, *(Path(name) for name in [*recipes, os.environ.get("QUANT_CONFIG")] if name), *own]


def settings_of(flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in Settings.model_fields}


def options_of(flags: Flags) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if name in Options.model_fields}


def prompts_of(flags: Flags) -> list[Prompt]:
    if "column_name" in flags and "prompts_file" not in flags:
        raise UsageError("--column-name needs --prompts-file")
    listed = read_prompts(flags["prompts_file"], flags.get("column_name")) if "prompts_file" in flags else []
    return [*flags.get("prompt", []), *listed]


def _add_fields(
    group: Any, model: type[BaseModel], types: Mapping[str, Callable[[str], Any]], without: Collection[str] = ()
) -> None:
    """Values stay text: pydantic converts and checks them, with the same messages as in Python."""
    for name, field in model.model_fields.items():
        if name in without:
            continue
        names = [name, *(other for other, own in OTHER_NAMES.items() if own == name)]
        kinds = get_args(field.annotation) or (field.annotation,)
        how: dict[str, Any] = {"metavar": "|".join(kinds) if all(isinstance(kind, str) for kind in kinds) else "N"}
        how = SPECIAL.get(name, {"action": argparse.BooleanOptionalAction} if bool in kinds else how)
        if name in types:
            how = how | {"type": types[name]}
        elif all(isinstance(kind, str) for kind in kinds):
            how = how | {"type": str.lower}
        elif kinds[0] in (int, float):
            how = how | {"type": kinds[0]}
        default = "" if field.default in (None, (), False) else f" (default: {str(field.default).lower()})"
        flags = [f"--{spelling.replace('_', '-')}" for spelling in names]
        group.add_argument(*flags, dest=name, help=f"{field.description}{default}", **how)
