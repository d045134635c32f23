"""Settings that people type, in JSON or YAML. Letter case is free, and a message can give a key's line."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lamina.errors import FileError, first_line
from lamina.utils.files.text import MAX_SETTINGS_BYTES, MIB, json_object, line_at, read_text

MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_JSON_DEPTH = MIB, 8, 32
DATA_KEYS = ("id2label", "label2id", "auto_map", "custom_pipelines", "task_specific_params")  # Their keys are data.
PASTED_SPACES = re.compile(r"(?:^ *|(?<=[:-]))\xa0[\xa0 ]*", re.MULTILINE)  # as web pages give them


@dataclass(frozen=True)
class Keyed:
    path: Path
    text: str
    fields: dict[str, Any]

    def place(self, key: object, occurrence: int = 0) -> str:
        """The file, and the key's line if it has one."""
        name = "[-_ ]".join(map(re.escape, re.split("[-_ ]", str(key))))
        found = list(re.finditer(rf"""(?:^ *|[{{,"'] ?)({name})["' ]*:""", self.text, re.I | re.M))
        return f"{self.path}, line {line_at(self.text, found[occurrence].start(1))}" if found else str(self.path)


def read_keyed_json(path: Path, caseless: Collection[str], last_wins: bool = False) -> Keyed:
    """Keys come back in lower case, and so do the values of those in `caseless`.

    With `last_wins`, a key may be repeated in one spelling, as some published checkpoints do.
    """
    text = read_text(path, MAX_SETTINGS_BYTES)
    file = Keyed(path, text, {})

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return dict(pairs) if last_wins else _without_conflicts(file, pairs)

    def folded(key: str, value: Any, depth: int) -> Any:
        if depth > MAX_JSON_DEPTH:
            raise FileError(f"{file.place(key)}: nested deeper than the limit of {MAX_JSON_DEPTH} levels; simplify it")
        if isinstance(value, dict) and key not in DATA_KEYS:
            pairs = ((name.strip().lower(), own) for name, own in value.items())
            return _without_conflicts(file, ((name, folded(name, own, depth + 1)) for name, own in pairs))
        if isinstance(value, list):
            return [folded(key, own, depth + 1) for own in value]
        return value.strip().lower() if isinstance(value, str) and key in caseless else value

    return Keyed(path, text, folded("", json_object(text, path, unique), 0))


def read_yaml(path: Path) -> Keyed:
    """Keys come back in lower case, with underscores between their words."""
    import yaml

    text = PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), read_text(path, MAX_YAML_BYTES))
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):  # Before building anything: aliases can multiply without end.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH or isinstance(event, yaml.AliasEvent):
                place = f"{path}, line {event.start_mark.line + 1}" if event.start_mark else path
                raise FileError(f"{place} has an alias, or over {MAX_YAML_DEPTH} levels; write its values out")
        root, content = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # A tag's constructor raises the rest.
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else line_at(text, error.position) if hasattr(error, "position") else None
        cause = getattr(error, "problem", None) or first_line(error)
        raise FileError(f"{path}{f', line {line}' if line else ''}: invalid YAML ({cause}); repair it") from None
    if root is None or not isinstance(content, dict):
        raise FileError(f"{path} must hold lines of `key: value`")
    for mapping in [root, *(value for _, value in root.value if isinstance(value, yaml.MappingNode))]:
        seen = set()
        for key, _ in mapping.value:
            if (name := _yaml_key(key.value)) in seen:
                raise FileError(f"{path}, line {key.start_mark.line + 1}: {name} is given twice; keep one")
            seen.add(name)
    return Keyed(path, text, {_yaml_key(key): value for key, value in content.items()})


def _yaml_key(key: object) -> str:
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def _without_conflicts(file: Keyed, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value and not key.startswith("_"):  # "_" is the usual way to comment.
            values = " and ".join(json.dumps(own)[:40] for own in (fields[key], value))
            raise FileError(f"{file.place(key, -1)}: {key} is given twice, as {values}; keep one")
        fields[key] = value
    return fields
