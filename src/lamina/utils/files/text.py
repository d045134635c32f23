"""The one place where a user's bytes become text."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from lamina.errors import FileError

MIB = 2**20
MAX_TEXT_BYTES = 256 * MIB
MAX_SETTINGS_BYTES = 16 * MIB

# UTF-32's marks begin with UTF-16's, so they come first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
LOW_CONTROLS = re.compile(rb"[\x01-\x08\x0e-\x1a]")  # UTF-16 has one in each Greek, Cyrillic or Arabic letter.
NOT_SPACE = re.compile(r"\S")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        if path.is_file() and path.stat().st_size > limit:
            raise _too_large(path, limit)
        with path.open("rb") as file:
            return read_stream(file, path, limit)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}; check the path") from None


def read_passage(path: Path) -> str:
    """Running text. Blank lines before and after it are no part of it."""
    text = read_text(path)
    if not (body := text.strip()):
        raise FileError(f"{path} is empty; give some text like the model's real input")
    start = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, start) + 1 : text.find("\n", start + len(body)) + 1 or len(text)]


def read_stream(stream: BinaryIO, name: object, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark. Every kind of line end becomes a newline."""
    data = bytearray()
    while block := stream.read(MIB):
        data += block
        if len(data) > limit:
            raise _too_large(name, limit)
    if data.startswith((b"PK\3\4", b"\x1f\x8b", b"PAR1\x15")):
        raise FileError(f"{name} is a workbook, an archive or Parquet, which is binary; export it as text or CSV")
    encoding = _encoding(data)
    try:
        text = _with_newlines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _with_newlines(data[: error.start].decode(encoding, errors="replace")).count("\n") + 1
        raise FileError(f"{name}, line {line}: this is not {encoding.upper()} text; save it as UTF-8") from None
    if (zero := text.find("\0")) >= 0:
        raise FileError(f"{name}, line {line_at(text, zero)}: this is binary data (a NUL); give plain text")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")  # Files joined with `cat` keep their marks.


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def read_json(path: Path, limit: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    return json_object(read_text(path, limit), path)


def read_stored(path: Path, newest_format: int) -> dict[str, Any]:
    """A file that Lamina wrote, in a format that this version knows."""
    content = read_json(path, MAX_TEXT_BYTES)
    if isinstance(content.get("format"), int) and content["format"] > newest_format:
        raise FileError(f"{path} has format {content['format']}, from a later Lamina; upgrade to read it")
    return content


def json_object(
    text: str, name: object, from_pairs: Callable[[list[tuple[str, Any]]], Any] | None = None
) -> dict[str, Any]:
    with _json_errors(name):
        content = json.loads(text, object_pairs_hook=from_pairs) if text.strip() else None
    if not isinstance(content, dict):
        raise FileError(f"{name} must hold a JSON object, in braces")
    return content


def json_values(text: str, name: object) -> Iterator[tuple[int, Any]]:
    """One value after another, on a line each or spread over several, with the line on which each starts."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        if end and text.find("\n", end, start) < 0:
            raise FileError(f"{name}, line {line}: invalid JSON (more follows the value); put one value on each line")
        with _json_errors(name, line):
            value, end = decoder.raw_decode(text, start)
        yield line, value


@contextmanager
def _json_errors(name: object, first_line: int | None = None) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        rest, before = error.doc[error.pos : error.pos + 2], error.doc[: error.pos].rstrip()
        cause = error.msg
        if rest.startswith(("//", "/*", "#")):
            cause = "it has no comments"
        elif rest.startswith(("]", "}")) and before.endswith(","):
            cause = "a comma before the closing bracket"
        elif rest.startswith(("'", "\u201c", "\u201d")):
            cause = 'its quotation mark is "'
        # A record that lacks its end is noticed only on the next line.
        begun = f" in what starts on line {first_line}" if first_line not in (None, error.lineno) else ""
        raise FileError(f"{name}, line {error.lineno}: invalid JSON ({cause}){begun}; repair it") from None
    except (RecursionError, ValueError):
        place = f"{name}, line {first_line}" if first_line else name
        raise FileError(f"{place} has JSON nested too deeply, or a number too long; simplify it") from None


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytearray) -> str:
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    head = bytes(data[:4096])
    even, odd = head[0::2].count(0), head[1::2].count(0)  # Only UTF-16 puts zero bytes in text.
    is_utf8 = "\ufffd" not in codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    if even == odd or (is_utf8 and 4 * abs(even - odd) < len(head) and not LOW_CONTROLS.search(head)):
        return "utf-8"  # A stray NUL does not make it UTF-16.
    return "utf-16-le" if odd > even else "utf-16-be"


def _too_large(name: object, limit: int) -> FileError:
    return FileError(f"{name} is larger than the limit of {limit // MIB} MiB; split it, or give another file")
