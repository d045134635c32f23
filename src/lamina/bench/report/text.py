"""Markdown and CSV, in which a user's text stays text."""

import csv
import io
import json
import re
from collections.abc import Mapping
from typing import Any

from lamina.bench.compare import Comparison
from lamina.bench.results import Results
from lamina.bench.tables import Table, remarks, summary, tables_of
from lamina.bench.tree import profile_tables
from lamina.utils.files.showing import printable

MARKUP = re.compile(r"([\\`*\[\]|#~!]|(?<!\w)_|_(?!\w))")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\n")


def markdown(files: Mapping[str, Results], comparison: Comparison | None) -> str:
    blocks = ["# Lamina report"]
    for name, results in files.items():
        blocks += [f"## {_escaped(name)}", *map(_escaped, summary(results))]
        blocks += [*map(_table, tables_of(results) + profile_tables(results)), *map(_escaped, remarks(results))]
    if comparison:
        blocks += ["## Comparison", _table(comparison.table()), *map(_escaped, comparison.notes)]
    return "\n\n".join(blocks) + "\n"


def cells_as_csv(files: Mapping[str, Results]) -> str:
    """A row for each cell."""
    return _csv(
        [
            {"file": name, **cell["settings"], **cell.get("metrics", {})}
            | {"check_passed": cell.get("check", {}).get("passed"), "error": cell.get("error")}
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
            for phase, rows in cell.get("profile", {}).items()
            for row in rows
        ]
    )


def _csv(rows: list[dict[str, Any]]) -> str:
    names, out = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(out, lineterminator="\n").writerows([_inert(value) for value in line] for line in lines)
    return out.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, str):
        value = printable(value)  # The writer would leave a carriage return unquoted, to start a row of its own.
    is_formula = isinstance(value, str) and (
        value.startswith(FORMULA_STARTS) or value.lstrip().startswith(FORMULA_STARTS)
    )
    return f"'{value}" if is_formula else value


def _table(table: Table) -> str:
    header = table.header or [""] * len(table.rows[0])
    lines = [[_escaped(text) for text in row] for row in [header, *table.rows]]
    lines.insert(1, ["---"] * len(header))
    title = f"### {_escaped(table.title)}\n\n" if table.title else ""
    return title + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    plain = (
        MARKUP.sub(r"\\\1", printable(" ".join(text.split())))
        .replace("&", "&amp;")
        .replace("<", "&lt;")
        .replace(">", "&gt;")
    )
    return "&emsp;" * ((len(text) - len(text.lstrip(" "))) // 2) + plain
