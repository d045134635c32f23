"""A checkpoint's small files: its config, generation settings and tokenizer."""

import re
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from lamina.checkpoint.location import Location
from lamina.errors import CheckpointError, UsageError, first_line, notice
from lamina.files.text import read_json

LAYER_INDEX_LISTS = ("moe_layers", "mlp_only_layers")  # They name some layers, rather than describe each.
# By the end of a field's name.
LARGEST = {
    r"(layers?|hc_mult|iters)$": 2**12,
    r"(experts|heads?|groups?|per_tok|topk)$": 2**16,
    r"(dim|rank|hidden_size|n_embd|n_inner|intermediate_size(_mlp)?)$": 2**20,
    r"vocab_size$": 2**24,
}


def read_config(location: Location, trust_remote_code: bool = False) -> PreTrainedConfig:
    path = location.folder / "config.json"
    if not path.is_file():
        raise CheckpointError(f"{location.name} has no config.json; give a model saved by transformers")
    fields = read_json(path)
    for part in (fields, fields.get("text_config")):
        _check_sizes(path, part if isinstance(part, dict) else {})
    model_type = fields.get("model_type")
    known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not known and "auto_map" not in fields:
        raise CheckpointError(f"{path} has the unknown model_type {model_type!r}; correct it, or upgrade transformers")
    if not known and not trust_remote_code:
        raise CheckpointError(f"{location.name} brings code of its own; if you trust it, set trust_remote_code")
    try:
        if "auto_map" in fields and trust_remote_code:
            return AutoConfig.from_pretrained(location.folder, trust_remote_code=True)
        return CONFIG_MAPPING[model_type].from_dict(fields)
    except Exception as error:  # Each family validates in its own way.
        raise CheckpointError(f"{path} is not a valid {model_type} config: {first_line(error)}") from None


def _check_sizes(path: Path, fields: dict[str, Any]) -> None:
    """Before transformers sees them: it would build a list entry for each of a billion layers."""
    for name, value in fields.items():
        most = next((most for pattern, most in LARGEST.items() if re.search(pattern, name)), None)
        if most and type(value) is int and value > most:
            raise CheckpointError(f"{path} has {name} {value:,}, over the limit of {most:,}; correct it")


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The text model's part of a multimodal config, with what it inherits. Any other config is its own."""
    text = getattr(config, "text_config", None)
    if not isinstance(text, PreTrainedConfig):
        return config
    for name in ("dtype", "eos_token_id"):
        if getattr(config, name, None) is not None:
            setattr(text, name, getattr(config, name))
    if config.model_type != "llama4":  # Its text model brings a head of its own.
        text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    return text


def keep_first_layers(config: PreTrainedConfig, count: int) -> None:
    """Cuts the depth, and with it every list that has an entry per layer."""
    config = text_config(config)
    depth = config.num_hidden_layers
    if count > depth:
        raise UsageError(f"num_layers is {count}, but the model has {depth}; use 1 to {depth}, or 0 for all")
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and name in LAYER_INDEX_LISTS:
            setattr(config, name, [index for index in value if index < count])
        elif isinstance(value, list) and len(value) >= depth and ("layer" in name or name == "compress_ratios"):
            setattr(config, name, value[:count])
            if name.endswith("types") and (dropped := sorted(set(value) - set(value[:count]))):
                notice(f"the first {count} layers include no {' or '.join(dropped)} layer")
    config.num_hidden_layers = count


def read_generation_settings(location: Location, config: PreTrainedConfig) -> dict[str, Any]:
    path = location.folder / "generation_config.json"
    settings = read_json(path) if path.is_file() else {}
    if settings.get("eos_token_id") is None:
        settings["eos_token_id"] = getattr(text_config(config), "eos_token_id", None)
    return settings


def read_tokenizer(
    location: Location, config: PreTrainedConfig, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase | None:
    if not location.has_tokenizer:
        return None
    try:
        return AutoTokenizer.from_pretrained(location.folder, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise CheckpointError(f"cannot read the tokenizer of {location.name}: {first_line(error)}") from None
