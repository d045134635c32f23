"""Files of prompts: lines of text, JSON Lines, or a table."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lamina.errors import FileError
from lamina.files.text import MAX_TEXT_BYTES, parse_json, read_text

MAX_PROMPTS = 1_000_000
USUAL_COLUMNS = ("prompt", "prompts", "text")
SEPARATORS = ",;\t|"
HEADER_LINES = 20  # A title or a note may stand above the header.

Prompt = str | list[int]


def read_prompts(path: Path, column: str | None = None) -> list[Prompt]:
    """The suffix gives the format. Blank lines and empty rows are skipped."""
    text, suffix = read_text(path), path.suffix.lower()
    if text.count("\n") > 20 * MAX_PROMPTS:
        raise _too_many(path)
    found: Iterable[Prompt]
    if suffix in (".jsonl", ".ndjson", ".json") or (column and text.lstrip().startswith("{")):
        found = _from_json(path, text, column)
    elif suffix in (".csv", ".tsv") or column:
        found = _from_table(path, text, column)
    else:
        found = (line for _, line in _lines(text))
    prompts: list[Prompt] = []
    for prompt in found:
        if len(prompts) == MAX_PROMPTS:
            raise _too_many(path)
        prompts.append(prompt)
    if not prompts:
        raise FileError(f"{path} holds no prompts; put one on each line")
    return prompts


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line.rstrip("\n")) for number, line in enumerate(io.StringIO(text), 1) if line.strip())


def _from_json(path: Path, text: str, column: str | None) -> Iterator[Prompt]:
    if path.suffix.lower() == ".json" and text.lstrip().startswith("["):
        records = ((f"item {number}", item) for number, item in enumerate(parse_json(text, path), 1))
    else:
        records = ((f"line {number}", parse_json(line, path, number)) for number, line in _lines(text))
    for place, record in records:
        if isinstance(record, dict):
            index = _column_index(list(record), column, f"{path}, {place}")
            if index is None and (column or len(record) != 1):
                raise _no_column(f"{path}, {place}", list(record), column)
            record = list(record.values())[index or 0]
        if not record or not (isinstance(record, str) or _is_token_ids(record)):
            raise FileError(f"{path}, {place}: a prompt must be some text or a list of token ids, not {record!r:.40}")
        yield record


def _from_table(path: Path, text: str, column: str | None) -> Iterator[Prompt]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    lines = io.StringIO(text)
    header_line, separator, names, index = _find_header(path, lines, column)
    rows = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    start = header_line + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(names) :]):
                raise FileError(f"{path}, line {start}: more cells than the header has; quote text with {separator!r}")
            if any(cell.strip() for cell in row):
                if index >= len(row) or not row[index].strip():
                    raise FileError(f"{path}, line {start}: the {names[index]} cell is empty; fill it or drop the row")
                yield row[index]
            start = header_line + rows.line_num + 1
    except csv.Error as error:
        raise FileError(f"{path}, line {start}: {error}; check its quotation marks") from None


def _find_header(path: Path, lines: io.StringIO, column: str | None) -> tuple[int, str, list[str], int]:
    """Reads up to the header, and returns its line, separator and names, and the place of the prompts' column."""
    widest: list[str] = []
    for number in range(1, HEADER_LINES + 1):
        line = lines.readline()
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in SEPARATORS}
        for separator, names in splits.items():
            if (index := _column_index(names, column, f"{path}, line {number}")) is not None:
                # Under a single name, nothing separates: a comma is a part of the prompt.
                return number, separator if len(names) > 1 else "\0", names, index
        widest = widest or max(splits.values(), key=len)
    raise _no_column(str(path), widest, column)


def _column_index(names: list[str], column: str | None, place: str) -> int | None:
    if column in names and names.count(column) == 1:
        return names.index(column)
    folded = [name.strip().casefold() for name in names]
    for wanted in [column.strip().casefold()] if column else USUAL_COLUMNS:
        if folded.count(wanted) > 1:
            raise FileError(f"{place}: several columns are called {wanted}; rename all but one")
        if wanted in folded:
            return folded.index(wanted)
    return None


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _no_column(place: str, names: list[str], column: str | None) -> FileError:
    found = ", ".join(names)[:120] or "nothing"
    return FileError(
        f"{place}: no column is called {column or 'prompt or text'}; --column-name can name one of {found}"
    )


def _too_many(path: Path) -> FileError:
    return FileError(f"{path} has more than the limit of {MAX_PROMPTS:,} prompts; split it")
