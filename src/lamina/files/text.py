"""The one place where a user's bytes become text."""

import codecs
import json
from pathlib import Path
from typing import Any, BinaryIO

from lamina.errors import FileError

MIB = 2**20
MAX_TEXT_BYTES = 256 * MIB
MAX_SETTINGS_BYTES = 16 * MIB
MAX_YAML_BYTES, MAX_YAML_DEPTH = MIB, 8

# UTF-32's marks begin with UTF-16's, so they come first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        if path.is_file() and path.stat().st_size > limit:
            raise _too_large(path, limit)
        with path.open("rb") as file:
            return read_stream(file, path, limit)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}; check the path") from None


def read_stream(stream: BinaryIO, name: object, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark. Every kind of line end becomes a newline."""
    data = bytearray()
    while block := stream.read(MIB):
        data += block
        if len(data) > limit:
            raise _too_large(name, limit)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise FileError(f"{name}, line {line}: this is not {encoding.upper()} text; save it as UTF-8") from None
    if "\0" in text:
        raise FileError(f"{name} holds binary data; give a text file")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    content = parse_json(read_text(path, limit), path)
    if not isinstance(content, dict):
        raise FileError(f"{path} must hold a JSON object, in braces")
    return content


def read_stored(path: Path, newest_format: int) -> dict[str, Any]:
    """A file that Lamina wrote, in a format that this version knows."""
    content = read_json(path, MAX_TEXT_BYTES)
    if isinstance(content.get("format"), int) and content["format"] > newest_format:
        raise FileError(f"{path} has format {content['format']}, from a later Lamina; upgrade to read it")
    return content


def read_yaml(path: Path) -> dict[str, Any]:
    """Settings of at most two levels, with their keys in lower case."""
    import yaml

    text = read_text(path, MAX_YAML_BYTES)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):  # Before building anything: aliases can multiply without end.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH or isinstance(event, yaml.AliasEvent):
                raise FileError(f"{path} has an alias, or over {MAX_YAML_DEPTH} levels; write its values out")
        root, content = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise FileError(f"{place}: invalid YAML ({getattr(error, 'problem', None) or error}); repair it") from None
    if root is None or not isinstance(content, dict):
        raise FileError(f"{path} must hold lines of `key: value`")
    seen = set()
    for key, _ in root.value:
        if (name := str(key.value).strip().lower()) in seen:
            raise FileError(f"{path}, line {key.start_mark.line + 1}: {name} is given twice; keep one")
        seen.add(name)
    return {str(key).strip().lower(): value for key, value in content.items()}


def parse_json(text: str, name: object, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FileError(
            f"{name}, line {first_line + error.lineno - 1}: invalid JSON ({error.msg}); repair it"
        ) from None
    except (RecursionError, ValueError):
        raise FileError(f"{name} has JSON nested too deeply, or a number too long; simplify it") from None


def _encoding(data: bytearray) -> str:
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)  # Only UTF-16 puts zero bytes in text.
    return "utf-8" if even == odd else "utf-16-le" if odd > even else "utf-16-be"


def _too_large(name: object, limit: int) -> FileError:
    return FileError(f"{name} is larger than the limit of {limit // MIB} MiB; split it, or give another file")
