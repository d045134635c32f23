"""How a checkpoint asks to be run: its generation settings, and the tokens that end a turn."""

from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from lamina.checkpoint.hub import Location
from lamina.checkpoint.model_config import text_config
from lamina.utils.files.settings import read_json_settings

DUMPED_MAX_LENGTH = 20  # Old versions of transformers wrote this default of theirs into config.json.


def read_generation_settings(location: Location, config: PreTrainedConfig) -> dict[str, Any]:
    """From generation_config.json; or, as checkpoints did it before there was such a file, from config.json."""
    if (location.folder / "generation_config.json").is_file():
        settings = _fields(location, "generation_config.json")
    else:
        names = vars(GenerationConfig())
        settings = {
            name: value
            for fields in _config_levels(location)
            for name, value in fields.items()
            if name in names and value is not None and (name, value) != ("max_length", DUMPED_MAX_LENGTH)
        }
    if settings.get("eos_token_id") is None:
        settings["eos_token_id"] = getattr(text_config(config), "eos_token_id", None)
    return settings


def end_of_turn_ids(location: Location, settings: dict[str, Any], tokenizer: Any) -> list[int]:
    """Publishers name the token that ends an answer in any one of three files."""
    named = [fields.get("eos_token_id") for fields in (settings, *_config_levels(location))]
    named += [getattr(tokenizer, name, None) for name in ("eos_token_id", "eot_token_id")]
    tokens = [token for value in named for token in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(token for token in tokens if type(token) is int and token >= 0))


def _config_levels(location: Location) -> list[dict[str, Any]]:
    """The text model's fields, and then the outer ones. A config object has dropped those about generation."""
    fields = _fields(location, "config.json")
    inner = fields.get("text_config")
    return [inner, fields] if isinstance(inner, dict) else [fields]


def _fields(location: Location, name: str) -> dict[str, Any]:
    return read_json_settings(location.folder / name, ["early_stopping"], last_wins=True).fields
