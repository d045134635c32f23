"""Files of prompts: lines of text, JSON Lines, or a table."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lamina.errors import FileError
from lamina.utils.files.text import MAX_TEXT_BYTES, json_values, read_text

MAX_PROMPTS = 1_000_000
USUAL_COLUMNS = ("prompt", "prompts", "text")
SEPARATORS = ",;\t|"
HEADER_LINES = 20  # A title or a note may stand above the header.
LONGEST_HEADER = 2**20  # characters
LONGEST_NAME = 3  # words; a line with a longer cell is a prompt that happens to mention a column
LINE = re.compile(r"[^\n]*\n|[^\n]+")

Prompt = str | list[int]


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    column: int  # of the prompts

    @property
    def has_one_name(self) -> bool:
        return sum(bool(name.strip()) for name in self.names) == 1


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
        found = (line.rstrip("\n") for line in _lines(text) if line.strip())
    prompts: list[Prompt] = []
    for prompt in found:
        if len(prompts) == MAX_PROMPTS:
            raise _too_many(path)
        prompts.append(prompt)
    if not prompts:
        raise FileError(f"{path} holds no prompts; put one on each line")
    return prompts


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in LINE.finditer(text))


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each with its place. A file that is one array holds its items."""
    values = json_values(text, path)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(first[0][1], list) and not (first[0][1] and _is_token_ids(first[0][1])):
        return ((f"item {number}", item) for number, item in enumerate(first[0][1], 1))
    return ((f"line {number}", value) for number, value in itertools.chain(first, values))


def _from_json(path: Path, text: str, column: str | None) -> Iterator[Prompt]:
    first_keys = None
    for place, record in _records(path, text):
        if isinstance(record, dict):
            keys = [key.strip().casefold() for key in record]
            index, first_keys = _column_index(list(record), column, f"{path}, {place}"), first_keys or keys
            # A lone key of any name will do, unless this record merely lacks the others.
            if index is None and (column or len(keys) != 1 or keys != first_keys):
                raise _no_column(f"{path}, {place}", list(record), column)
            record = list(record.values())[index or 0]
        if not record or not (isinstance(record, str) or _is_token_ids(record)):
            raise FileError(f"{path}, {place}: a prompt must be some text or a list of token ids, not {record!r:.40}")
        yield record


def _from_table(path: Path, text: str, column: str | None) -> Iterator[Prompt]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    if not text.strip():
        return
    header_line, separator, names, index = _find_header(path, text, column)
    lines = itertools.islice(_lines(text), header_line, None)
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


def _find_header(path: Path, text: str, column: str | None) -> Header:
    """The first line that names the prompts' column, unless it is a title such as "Prompts" above the real one."""
    top = itertools.islice(enumerate(_lines(text), 1), 50 * HEADER_LINES)
    lines = [(number, line[:LONGEST_HEADER]) for number, line in top if line.strip(f"{SEPARATORS} \n")]
    headers = (
        (place, header)
        for place, (number, line) in enumerate(lines[:HEADER_LINES])
        if (header := _as_header(path, number, line, column))
    )
    first_place, first = next(headers, (0, None))
    if first is None:
        splits = (_cells(line, mark) for _, line in lines[:HEADER_LINES] for mark in SEPARATORS)
        raise _no_column(str(path), max(splits, key=len, default=[]), column)
    for place, header in headers if first.has_one_name else ():
        if header.has_one_name:
            title, name = (own.names[own.column].strip().casefold() for own in (first, header))
            if place == first_place + 1 and title == f"{name}s":
                return header
        elif all(len(name.split()) <= LONGEST_NAME for name in header.names):
            below = csv.reader(itertools.islice(_lines(text), header.line, None), delimiter=header.separator)
            if len(next(filter(any, below), ())) == len(header.names):
                return header
    return first


def _as_header(path: Path, number: int, line: str, column: str | None) -> Header | None:
    for separator in SEPARATORS:
        names = _cells(line, separator)
        if (index := _column_index(names, column, f"{path}, line {number}")) is not None:
            # Under a single name, nothing separates: a comma is a part of the prompt.
            return Header(number, separator if len(names) > 1 else "\0", names, index)
    return None


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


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
