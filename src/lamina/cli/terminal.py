"""Results go to standard output; progress and notices go to standard error."""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from lamina.utils.files.escaping import one_line, printable
from lamina.utils.startup import is_first_rank

if TYPE_CHECKING:
    from lamina.bench.formatting import Table

UNLIMITED_WIDTH = 2**30  # so that rich neither wraps nor truncates


def print_message(message: str, fresh_line: bool = False) -> None:
    """One line on standard error. A closed pipe there changes neither the run nor its exit status."""
    try:
        start = "\n" if fresh_line and sys.stderr.isatty() else ""
        print(f"{start}lamina: {one_line(message)}", file=sys.stderr, flush=True)
    except OSError:
        redirect_to_devnull(sys.stderr)


def redirect_to_devnull(stream: TextIO) -> None:
    """For a stream that has failed: Python flushes it again at exit, and would report the same error."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write(text: str) -> None:
    """Writes text unchanged to a pipe, and with its control characters escaped to a terminal."""
    if not is_first_rank():
        return
    if sys.stdout.isatty():
        text = printable(text)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def write_lines(lines: Iterable[str]) -> None:
    write("".join(f"{one_line(line)}\n" for line in lines))


def write_table(table: "Table") -> None:
    """Aligns columns of numbers to the right, and others to the left."""
    import rich.table
    from rich.console import Console
    from rich.rule import Rule
    from rich.text import Text

    grid = rich.table.Table.grid(padding=(0, 2))
    for index in range(len(table.header)):
        is_numeric = all(row[index][:1] in "+-0123456789" for row in table.rows)
        grid.add_column(justify="right" if is_numeric else "left")
    # rich would parse markup and emoji codes in a plain string, but not in a Text.
    if table.header:
        grid.add_row(*(Text(one_line(heading)) for heading in table.header))
        grid.add_row(*(Rule(characters="-") for _ in table.header))
    for row in table.rows:
        grid.add_row(*(Text(one_line(text)) for text in row))
    rendered = io.StringIO()
    Console(file=rendered, width=UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False).print(grid)
    write_lines(["", table.title] if table.title else [""])
    write_lines(line.rstrip() for line in rendered.getvalue().splitlines())


@contextmanager
def progress(logs: bool = False) -> Iterator[Callable[[str, float], None]]:
    """Yields a callback that takes a description and the fraction completed.

    In a pipe it shows nothing or, with `logs`, a line for each quarter.
    """
    shown = set()

    def log(description: str, fraction: float) -> None:
        step = (description, int(4 * fraction))
        if logs and is_first_rank() and step not in shown:
            shown.add(step)
            print_message(f"{description}: {fraction:.0%}" if fraction else description)

    if not (sys.stderr.isatty() and is_first_rank()):
        yield log
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    # No automatic refresh: its thread would take a core from what is being timed.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda description, fraction: bar.update(
            task, description=one_line(description), completed=fraction, refresh=True
        )


class NoticeHandler(logging.Handler):
    """Prints each notice once, however many cells of a sweep give it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self._seen:
            self._seen.add(message)
            print_message(message)
