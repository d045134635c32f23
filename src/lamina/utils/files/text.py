"""The one place where a user's bytes are decoded to text."""

import codecs
import json
import re
from pathlib import Path
from typing import BinaryIO

from lamina.errors import FileError

MIB = 2**20
MAX_TEXT_BYTES = 256 * MIB
MAX_SETTINGS_BYTES = 16 * MIB

BINARY_SIGNATURES = (b"PK\3\4", b"\x1f\x8b", b"PAR1\x15")  # zip and xlsx, gzip, Parquet
NON_LATIN_HIGH_BYTES = re.compile(rb"[\x01-\x08\x0e-\x1a]")  # of UTF-16's Greek, Cyrillic, Arabic and Thai letters


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        if path.is_file() and path.stat().st_size > limit:
            raise _too_large(path, limit)
        with path.open("rb") as file:
            return read_stream(file, path, limit)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}; check the path") from None


def read_passage(path: Path) -> str:
    """Running text, without the blank lines before and after it."""
    text = read_text(path)
    if not text.strip():
        raise FileError(f"{path} is empty; give some text like the model's real input")
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    last_newline = text.find("\n", len(text.rstrip()))
    if last_newline < 0:
        return text[start:]
    return text[start : last_newline + 1]


def read_stream(stream: BinaryIO, name: object, limit: int = MAX_TEXT_BYTES) -> str:
    """Decodes UTF-8 or UTF-16, with or without a byte-order mark. Every kind of line end becomes a newline."""
    data = bytearray()
    while block := stream.read(MIB):
        data += block
        if len(data) > limit:
            raise _too_large(name, limit)
    if data.startswith(BINARY_SIGNATURES):
        raise FileError(f"{name} is a workbook, an archive or Parquet, which is binary; export it as text or CSV")
    encoding: str = json.detect_encoding(data)
    if encoding not in ("utf-16", "utf-32"):  # It gives these names only for a byte-order mark.
        encoding = _encoding_without_bom(data[:4096])
    try:
        text = _normalize_newlines(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _normalize_newlines(data[: error.start].decode(encoding, errors="replace")).count("\n") + 1
        raise FileError(f"{name}, line {line}: this is not {encoding.upper()} text; save it as UTF-8") from None
    nul = text.find("\0")
    if nul >= 0:
        raise FileError(f"{name}, line {line_at(text, nul)}: this is binary data (a NUL); give plain text")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")  # Files joined with `cat` keep their byte-order marks.


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_without_bom(head: bytearray) -> str:
    """Only UTF-16 puts zero bytes in text, and their offsets give its byte order.

    `json.detect_encoding` needs the first character to be Latin, which a prompt's need not be. Statistical detectors
    misread short prompts: charset-normalizer takes a line of "Hi!" in UTF-8 for UTF-16.
    """
    even_zeros = head[0::2].count(0)
    odd_zeros = head[1::2].count(0)
    is_valid_utf8 = "\ufffd" not in codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    zeros_are_rare = 4 * abs(even_zeros - odd_zeros) < len(head)
    has_stray_nuls = is_valid_utf8 and zeros_are_rare and not NON_LATIN_HIGH_BYTES.search(head)
    if even_zeros == odd_zeros or has_stray_nuls:
        return "utf-8"
    return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"


def _too_large(name: object, limit: int) -> FileError:
    return FileError(f"{name} is larger than the limit of {limit // MIB} MiB; split it, or give another file")
