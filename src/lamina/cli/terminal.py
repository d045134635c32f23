"""Results go to standard output; progress and notices go to standard error."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO

from lamina.utils.files.showing import one_line, printable
from lamina.utils.startup import is_first_rank

if TYPE_CHECKING:
    from lamina.bench.tables import Table


def tell(message: str, fresh_line: bool = False) -> None:
    """One line on standard error. If nobody reads that any more, the run and its exit status go on as they were."""
    try:
        print("\n" * (fresh_line and sys.stderr.isatty()) + f"lamina: {one_line(message)}", file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Python flushes once more as it exits, and would complain of the same fault."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def write(text: str) -> None:
    """Generated text: exact in a pipe, and harmless on a terminal."""
    if not is_first_rank():
        return
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write((printable(text) if sys.stdout.isatty() else text).encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def write_lines(lines: Iterable[str]) -> None:
    write("".join(f"{one_line(line)}\n" for line in lines))


def write_table(table: "Table") -> None:
    """Columns of words go to the left, and those of numbers to the right."""
    lines = [[one_line(text) for text in row] for row in ([table.header] if table.header else []) + table.rows]
    columns = list(zip(*lines, strict=True))
    widths = [max(map(len, column)) for column in columns]
    numeric = [bool(table.header) and all(text[:1] in "+-0123456789" for text in column[1:]) for column in columns]
    if table.header:
        lines.insert(1, ["-" * width for width in widths])
    aligned = (
        "  ".join(t.rjust(w) if right else t.ljust(w) for t, w, right in zip(line, widths, numeric, strict=True))
        for line in lines
    )
    write_lines(["", *filter(None, [table.title]), *(line.rstrip() for line in aligned)])


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Gives a function of what is being done and the share that is finished. It shows nothing in a pipe."""
    if not (sys.stderr.isatty() and is_first_rank()):
        yield lambda doing, done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    # No automatic refresh: its thread would take a core from what is being timed.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda doing, done: bar.update(task, description=one_line(doing), completed=done, refresh=True)


class NoticeHandler(logging.Handler):
    """Prints each notice once, however many cells of a sweep give it."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._seen:
            self._seen.add(message)
            tell(message)
