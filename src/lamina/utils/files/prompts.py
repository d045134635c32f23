"""Files of prompts: lines of text, JSON Lines, or a table."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lamina.errors import FileError
from lamina.utils.files.json_text import parse_json_values
from lamina.utils.files.text import MAX_TEXT_BYTES, read_text

MAX_PROMPTS = 1_000_000
MAX_LINES = 20 * MAX_PROMPTS  # Blank lines take time to skip too.
DEFAULT_COLUMNS = ("prompt", "prompts", "text")
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # `read_text` refuses it, so it splits no line.
HEADER_LINES = 20  # A title or a note may stand above the header.
MAX_HEADER_CHARACTERS = 2**20
MAX_NAME_WORDS = 3  # A line with a longer cell is a prompt that happens to mention a column, not a header.
LINE = re.compile(r"[^\n]*\n|[^\n]+")

Prompt = str | list[int]


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    column: int  # of the prompts

    @property
    def column_name(self) -> str:
        return self.names[self.column].strip().casefold()

    @property
    def has_one_name(self) -> bool:
        return sum(bool(name.strip()) for name in self.names) == 1


def read_prompts(path: Path, column: str | None = None) -> list[Prompt]:
    """The suffix gives the format. Blank lines and empty rows are skipped."""
    text = read_text(path)
    suffix = path.suffix.lower()
    if text.count("\n") > MAX_LINES:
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


def _json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yields (place, record). If the file is one array, and not of token ids, its items are the records."""
    values = parse_json_values(text, path)
    first_two = list(itertools.islice(values, 2))
    if len(first_two) == 1:
        _, value = first_two[0]
        if isinstance(value, list) and not _is_token_ids(value):
            return ((f"{path}, item {number}", item) for number, item in enumerate(value, 1))
    return ((f"{path}, line {number}", value) for number, value in itertools.chain(first_two, values))


def _from_json(path: Path, text: str, column: str | None) -> Iterator[Prompt]:
    first_keys = None
    for place, record in _json_records(path, text):
        if isinstance(record, dict):
            keys = [key.strip().casefold() for key in record]
            if first_keys is None:
                first_keys = keys
            index = _column_index(list(record), column, place)
            if index is None:
                # A single key of any name is the prompt, unless the first record had other keys.
                if column or len(keys) != 1 or keys != first_keys:
                    raise _no_column(place, list(record), column)
                index = 0
            record = list(record.values())[index]
        if not record or not (isinstance(record, str) or _is_token_ids(record)):
            raise FileError(f"{place}: a prompt must be some text or a list of token ids, not {record!r:.40}")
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
    """The first line that names the prompts' column, unless that is a title such as "Prompts" above the header."""
    top = itertools.islice(enumerate(_lines(text), 1), 50 * HEADER_LINES)
    lines = [(number, line[:MAX_HEADER_CHARACTERS]) for number, line in top if line.strip(f"{SEPARATORS} \n")]
    lines = lines[:HEADER_LINES]
    candidates = _header_candidates(path, lines, column)
    first_position, first = next(candidates, (0, None))
    if first is None:
        splits = (_cells(line, separator) for _, line in lines for separator in SEPARATORS)
        raise _no_column(str(path), max(splits, key=len, default=[]), column)
    if not first.has_one_name:
        return first
    for position, header in candidates:
        if header.has_one_name:
            if position == first_position + 1 and first.column_name == f"{header.column_name}s":
                return header
        elif all(len(name.split()) <= MAX_NAME_WORDS for name in header.names):
            rows_below = csv.reader(itertools.islice(_lines(text), header.line, None), delimiter=header.separator)
            next_row = next(filter(any, rows_below), ())
            if len(next_row) == len(header.names):
                return header
    return first


def _header_candidates(path: Path, lines: list[tuple[int, str]], column: str | None) -> Iterator[tuple[int, Header]]:
    """Each of `lines` that names the prompts' column, with its position among them."""
    for position, (number, line) in enumerate(lines):
        for separator in SEPARATORS:
            names = _cells(line, separator)
            index = _column_index(names, column, f"{path}, line {number}")
            if index is not None:
                # In a table of one column, a comma is a part of the prompt.
                yield position, Header(number, separator if len(names) > 1 else NO_SEPARATOR, names, index)
                break


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _column_index(names: list[str], column: str | None, place: str) -> int | None:
    if column in names and names.count(column) == 1:
        return names.index(column)
    folded = [name.strip().casefold() for name in names]
    wanted_names = (column.strip().casefold(),) if column else DEFAULT_COLUMNS
    for wanted in wanted_names:
        if folded.count(wanted) > 1:
            raise FileError(f"{place}: several columns are called {wanted}; rename all but one")
        if wanted in folded:
            return folded.index(wanted)
    return None


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(type(token) is int for token in value)


def _no_column(place: str, names: list[str], column: str | None) -> FileError:
    found = ", ".join(names)[:120] or "nothing"
    return FileError(
        f"{place}: no column is called {column or 'prompt or text'}; --column-name can name one of {found}"
    )


def _too_many(path: Path) -> FileError:
    return FileError(f"{path} has more than the limit of {MAX_PROMPTS:,} prompts; split it")
