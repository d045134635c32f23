"""A checkpoint's small files: its config, generation settings and tokenizer."""

import codecs
import inspect
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from lamina.checkpoint.hub import Location
from lamina.errors import CheckpointError, UsageError, first_line, notice
from lamina.utils.files.keyed import Keyed, read_keyed_json
from lamina.utils.files.text import read_text

LAYER_INDEX_LISTS = ("moe_layers", "mlp_only_layers")  # They name some layers, rather than describe each.
# By the end of a field's name.
LARGEST = {
    r"(layers?|hc_mult|iters)$": 2**12,
    r"(experts|heads?|groups?|per_tok|topk)$": 2**16,
    r"(dim|rank|hidden_size|n_embd|n_inner|intermediate_size(_mlp)?)$": 2**20,
    r"vocab_size$": 2**24,
    r"num_labels$": 2**20,
    r"(window|chunk_size)$": 2**31 - 1,
}
# Times the depth. Each expert and each layer's norms cost time and memory before a model's size is known.
LARGEST_IN_ALL = {r"experts$": 2**18, r"^(hidden_size|n_embd)$": 2**25}
TINY_EXPERTS = ("doge",)  # Its experts are rows of one table.
# Fields whose values are names from a fixed list, all of them in lower case.
NAMED = {"model_type", "dtype", "torch_dtype", "rope_type", "type", "layer_types", "mlp_layer_types"}
NAMED |= {"hidden_act", "hidden_activation", "activation", "activation_function", "scoring_func", "topk_method"}
NAMED |= {"quant_method", "fmt", "scale_fmt", "activation_scheme"}


def read_config(location: Location, trust_remote_code: bool = False) -> PreTrainedConfig:
    path = location.folder / "config.json"
    if not path.is_file():
        raise CheckpointError(f"{location.name} has no config.json; give a model saved by transformers")
    file = read_keyed_json(path, NAMED, last_wins=True)
    _check_sizes(file, file.fields)
    fields = _spelt_for_transformers(file.fields)
    model_type = fields.get("model_type")
    known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not known and "auto_map" not in fields:
        place = file.place("model_type")
        raise CheckpointError(f"{place} has the unknown model_type {model_type!r}; correct it, or upgrade transformers")
    if not known and not trust_remote_code:
        raise CheckpointError(f"{location.name} brings code of its own; if you trust it, set trust_remote_code")
    try:
        if "auto_map" in fields and trust_remote_code:
            with _in_plain_utf8(location.folder) as folder:
                config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
            config.name_or_path = location.folder  # where its code is looked for later
            return config
        return CONFIG_MAPPING[model_type].from_dict(fields)
    except Exception as error:  # Each family validates in its own way.
        cause = first_line(error)
        place = file.place(field[1]) if (field := re.search(r"field '(\w+)'", cause)) else str(path)
        raise CheckpointError(f"{place} is not a valid {model_type} config: {cause}") from None


def _spelt_for_transformers(fields: dict[str, Any]) -> dict[str, Any]:
    """Gives back their capitals to the few families and fields that have any."""
    fields = fields | {name: _spelt_for_transformers(part) for name, part in _parts(fields).items()}
    families = {name.lower(): name for name in CONFIG_MAPPING.keys()}  # noqa: SIM118
    if not (family := families.get(str(fields.get("model_type")))):
        return fields
    spellings = {name.lower(): name for name in inspect.signature(CONFIG_MAPPING[family].__init__).parameters}
    return {spellings.get(name, name): value for name, value in fields.items()} | {"model_type": family}


def _check_sizes(file: Keyed, fields: dict[str, Any]) -> None:
    """Before transformers sees them: it would build a list entry for each of a billion layers."""
    sizes = {name: value for name, value in fields.items() if type(value) is int}
    depth = sizes.get("num_hidden_layers") or sizes.get("n_layer", 1)
    for name, value in sizes.items():
        most = next((most for pattern, most in LARGEST.items() if re.search(pattern, name)), None)
        if most and value > most:
            raise CheckpointError(f"{file.place(name)} has {name} {value:,}, over the limit of {most:,}; correct it")
    for name, value in sizes.items():
        most = next((most for pattern, most in LARGEST_IN_ALL.items() if re.search(pattern, name)), None)
        if most and value * depth > most and fields.get("model_type") not in TINY_EXPERTS:
            raise CheckpointError(
                f"{file.place(name)} has {name} {value:,} in each of {depth:,} layers, "
                f"over the limit of {most:,} in all; correct it"
            )
    for part in _parts(fields).values():
        _check_sizes(file, part)


def _parts(fields: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: part for name, part in fields.items() if name.endswith("_config") and isinstance(part, dict)}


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
    settings = read_keyed_json(path, ["early_stopping"], last_wins=True).fields if path.is_file() else {}
    if settings.get("eos_token_id") is None:
        settings["eos_token_id"] = getattr(text_config(config), "eos_token_id", None)
    return settings


def read_tokenizer(
    location: Location, config: PreTrainedConfig, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase | None:
    if not location.has_tokenizer:
        return None
    try:
        with _in_plain_utf8(location.folder) as folder:
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise CheckpointError(f"cannot read the tokenizer of {location.name}: {first_line(error)}") from None


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """For the files that transformers reads itself: the folder, or a stand-in if an editor has re-encoded any."""
    marked = [file for file in folder.iterdir() if file.suffix in (".json", ".jinja") and _has_mark(file)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        for file in folder.iterdir():
            if file in marked:
                Path(name, file.name).write_text(read_text(file), encoding="utf-8")
            else:
                Path(name, file.name).symlink_to(file.absolute())
        yield Path(name)


def _has_mark(file: Path) -> bool:
    """A byte-order mark, or the zero byte that UTF-16 gives a first bracket."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        head = opened.read(4)
    return head.startswith(codecs.BOM_UTF8) or 0 in head
