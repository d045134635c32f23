"""Hand-written settings in JSON or YAML. Keys are case-insensitive, and errors give a key's line."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lamina.errors import FileError, first_line
from lamina.utils.files.json_text import parse_json_object
from lamina.utils.files.text import MAX_SETTINGS_BYTES, MIB, line_at, read_text

MAX_YAML_BYTES = MIB
MAX_YAML_DEPTH = 8
MAX_JSON_DEPTH = 32
# The keys of these objects are data, not names of settings, so they keep their case.
DATA_OBJECTS = {"id2label", "label2id", "auto_map", "custom_pipelines", "task_specific_params"}
DATA_OBJECTS |= {"dynamic", "extra_config", "quantized_layers", "rank_pattern", "alpha_pattern"}  # by module
# YAML pasted from a web page has no-break spaces in its indentation, and after ":" and "-".
NO_BREAK_SPACES = re.compile(r"(?:^ *|(?<=[:-]))\xa0[\xa0 ]*", re.MULTILINE)


@dataclass(frozen=True)
class SettingsFile:
    path: Path
    text: str
    fields: dict[str, Any]

    def place(self, key: object, occurrence: int = 0) -> str:
        """The start of an error message: the path, and the key's line if the text has the key."""
        any_spelling = "[-_ ]".join(map(re.escape, re.split("[-_ ]", str(key))))
        pattern = rf"""(?:^ *|[{{,"'] ?)({any_spelling})["' ]*:"""
        matches = list(re.finditer(pattern, self.text, re.IGNORECASE | re.MULTILINE))
        if not matches:
            return str(self.path)
        return f"{self.path}, line {line_at(self.text, matches[occurrence].start(1))}"


def read_json_settings(path: Path, caseless: Collection[str], last_wins: bool = False) -> SettingsFile:
    """Lowercases the keys, and the values of the keys in `caseless`.

    With `last_wins`, a key may be repeated in one spelling, as it is in some published checkpoints.
    """
    text = read_text(path, MAX_SETTINGS_BYTES)
    file = SettingsFile(path, text, {})

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return dict(pairs) if last_wins else _dict_without_conflicts(file, pairs)

    def lowercase(key: str, value: Any, depth: int) -> Any:
        if depth > MAX_JSON_DEPTH:
            raise FileError(f"{file.place(key)}: nested deeper than the limit of {MAX_JSON_DEPTH} levels; simplify it")
        if isinstance(value, dict) and key not in DATA_OBJECTS:
            pairs = ((name.strip().lower(), item) for name, item in value.items())
            return _dict_without_conflicts(file, ((name, lowercase(name, item, depth + 1)) for name, item in pairs))
        if isinstance(value, list):
            return [lowercase(key, item, depth + 1) for item in value]
        if isinstance(value, str) and key in caseless:
            return value.strip().lower()
        return value

    return SettingsFile(path, text, lowercase("", parse_json_object(text, path, build_object), 0))


def _dict_without_conflicts(file: SettingsFile, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        is_comment = key.startswith("_")
        if key in fields and fields[key] != value and not is_comment:
            values = " and ".join(json.dumps(given)[:40] for given in (fields[key], value))
            raise FileError(f"{file.place(key, -1)}: {key} is given twice, as {values}; keep one")
        fields[key] = value
    return fields


def read_yaml_settings(path: Path) -> SettingsFile:
    """Converts the keys to snake_case."""
    text = NO_BREAK_SPACES.sub(lambda spaces: " " * len(spaces[0]), read_text(path, MAX_YAML_BYTES))
    try:
        _check_yaml_limits(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
        content = yaml.safe_load(text)
    # For a bad value such as `!!bool b`, a tag's constructor raises a built-in error.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise _invalid_yaml(path, text, error) from None
    if root is None or not isinstance(content, dict):
        raise FileError(f"{path} must hold lines of `key: value`")
    _check_unique_keys(path, root)
    for _, value in root.value:
        if isinstance(value, yaml.MappingNode):
            _check_unique_keys(path, value)
    return SettingsFile(path, text, {_snake_case(key): value for key, value in content.items()})


def _check_yaml_limits(path: Path, text: str) -> None:
    """Reads only the parser's events, because building nested aliases takes exponential time and memory."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_YAML_DEPTH or isinstance(event, yaml.AliasEvent):
            place = f"{path}, line {event.start_mark.line + 1}" if event.start_mark else path
            raise FileError(f"{place} has an alias, or over {MAX_YAML_DEPTH} levels; write its values out")


def _check_unique_keys(path: Path, mapping: yaml.Node) -> None:
    seen = set()
    for key, _ in mapping.value:
        name = _snake_case(key.value)
        if name in seen:
            raise FileError(f"{path}, line {key.start_mark.line + 1}: {name} is given twice; keep one")
        seen.add(name)


def _invalid_yaml(path: Path, text: str, error: Exception) -> FileError:
    place = str(path)
    if mark := getattr(error, "problem_mark", None):
        place += f", line {mark.line + 1}"
    elif hasattr(error, "position"):
        place += f", line {line_at(text, error.position)}"
    cause = getattr(error, "problem", None) or first_line(error)
    return FileError(f"{place}: invalid YAML ({cause}); repair it")


def _snake_case(key: object) -> str:
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())
