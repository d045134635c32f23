"""Markdown and CSV reports, with users' text escaped."""

import csv
import html
import io
import json
import re
from collections.abc import Mapping
from typing import Any

from lamina.bench.compare import Comparison
from lamina.bench.formatting import Table
from lamina.bench.profile_tree import profile_tables
from lamina.bench.results import Results
from lamina.bench.summary import remarks, summary
from lamina.bench.tables import tables_of
from lamina.utils.files.escaping import printable

MARKUP = re.compile(r"([\\`*\[\]|#~!]|(?<!\w)_|_(?!\w))")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\n")


def markdown(files: Mapping[str, Results], comparison: Comparison | None) -> str:
    blocks = ["# Lamina report"]
    for name, results in files.items():
        blocks += [f"## {_escape_markdown(name)}", *map(_escape_markdown, summary(results))]
        blocks += [
            *map(_markdown_table, tables_of(results) + profile_tables(results)),
            *map(_escape_markdown, remarks(results)),
        ]
    if comparison:
        blocks += ["## Comparison", _markdown_table(comparison.table()), *map(_escape_markdown, comparison.notes)]
    return "\n\n".join(blocks) + "\n"


def cells_as_csv(files: Mapping[str, Results]) -> str:
    """A row for each cell."""
    return _csv(
        [
            {"file": name, **cell.settings, **cell.metrics}
            | {"check_passed": cell.check.get("passed"), "error": cell.error}
            for name, results in files.items()
            for cell in results.cells
        ]
    )


def ops_as_csv(files: Mapping[str, Results]) -> str:
    """A row for each op of each profile."""
    return _csv(
        [
            {"file": name, "cell": index, "phase": phase, **row}
            for name, results in files.items()
            for index, cell in enumerate(results.cells)
            for phase, rows in cell.profile.items()
            for row in rows
        ]
    )


def _csv(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(map(_csv_value, names))
    for row in rows:
        writer.writerow(_csv_value(row.get(name)) for name in names)
    return output.getvalue()


def _csv_value(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)  # The writer does not quote a carriage return, which would start a new row.
    if text.startswith(FORMULA_STARTS) or text.lstrip().startswith(FORMULA_STARTS):
        return f"'{text}"  # A spreadsheet would run it as a formula.
    return text


def _markdown_table(table: Table) -> str:
    header = table.header or [""] * len(table.rows[0])
    lines = [[_escape_markdown(text) for text in row] for row in [header, *table.rows]]
    lines.insert(1, ["---"] * len(header))
    title = f"### {_escape_markdown(table.title)}\n\n" if table.title else ""
    return title + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape_markdown(text: str) -> str:
    """Markdown would drop a profile's indentation, so each two leading spaces become an em space."""
    indent = (len(text) - len(text.lstrip(" "))) // 2
    single_line = printable(" ".join(text.split()))
    return "&emsp;" * indent + html.escape(MARKUP.sub(r"\\\1", single_line), quote=False)
