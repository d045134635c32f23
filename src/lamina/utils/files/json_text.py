"""JSON parsing, with errors that name the file, the line and the cause."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lamina.errors import FileError
from lamina.utils.files.text import MAX_SETTINGS_BYTES, read_text

NOT_SPACE = re.compile(r"\S")


def read_json(path: Path, limit: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    return parse_json_object(read_text(path, limit), path)


def parse_json_object(
    text: str, name: object, object_pairs_hook: Callable[[list[tuple[str, Any]]], Any] | None = None
) -> dict[str, Any]:
    with _json_errors(name):
        content = json.loads(text, object_pairs_hook=object_pairs_hook) if text.strip() else None
    if not isinstance(content, dict):
        raise FileError(f"{name} must hold a JSON object, in braces")
    return content


def parse_json_values(text: str, name: object) -> Iterator[tuple[int, Any]]:
    """Yields (first line, value) for JSON Lines, in which a value may also span several lines."""
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while found := NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        if end > 0 and text.find("\n", end, start) < 0:
            raise FileError(f"{name}, line {line}: invalid JSON (more follows the value); put one value on each line")
        with _json_errors(name, line):
            value, end = decoder.raw_decode(text, start)
        yield line, value


@contextmanager
def _json_errors(name: object, first_line: int | None = None) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        # The parser notices an unterminated record only on the next line.
        begun = f" in what starts on line {first_line}" if first_line not in (None, error.lineno) else ""
        raise FileError(f"{name}, line {error.lineno}: invalid JSON ({_cause(error)}){begun}; repair it") from None
    except (RecursionError, ValueError):
        place = f"{name}, line {first_line}" if first_line else name
        raise FileError(f"{place} has JSON nested too deeply, or a number too long; simplify it") from None


def _cause(error: json.JSONDecodeError) -> str:
    """Names the usual mistakes in hand-written JSON, for which the parser says only "Expecting ..."."""
    following = error.doc[error.pos : error.pos + 2]
    if following.startswith(("//", "/*", "#")):
        return "it has no comments"
    if following.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma before the closing bracket"
    if following.startswith(("'", "\u201c", "\u201d")):
        return 'its quotation mark is "'
    return error.msg
