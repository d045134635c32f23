"""Saves a sweep's cells as they finish, and picks an interrupted sweep up where it stopped."""

import hashlib
import time
from pathlib import Path
from typing import Any

from lamina.bench.limits import rate_against
from lamina.bench.results import SAME_MACHINE, Results
from lamina.distributed.group import Group
from lamina.errors import FileError, notice
from lamina.utils.files.writing import is_stream
from lamina.utils.startup import is_first_rank

ALWAYS_SAVED, SAVING_SHARE = 100, 0.1  # Past this many cells, rewriting the file gets this share of the time at most.


class Journal:
    """Cells are numbered by their place in the sweep, and are kept in that order.

    A file that is already there stays as it is until the sweep is whole; meanwhile the cells go beside it.
    """

    def __init__(self, results: Results, sweep: object, total: int, path: Path | None, group: Group) -> None:
        """`sweep` is whatever defines the cells. Its `repr` must not change between processes."""
        self.results, self.total, self._path, self._group = results, total, path, group
        identity = (sweep, [results.machine.get(name) for name in SAME_MACHINE], results.versions)
        results.unfinished = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self._next_save = 0.0
        # Where the cells go until the last is done. A pipe gets one copy, at the end.
        self._draft = None if path is None or is_stream(path) else path
        if self._draft and self._draft.is_file() and not self._unfinished_in(self._draft):
            self._draft = self._draft.with_name(f"{self._draft.name}.partial")
        if earlier := group.first(self._unfinished_in(self._draft)):
            results.cells, results.machine = earlier.measured, earlier.machine  # One file has one pair of ceilings.
            notice(f"resuming {self._draft}: {len(results.cells)} of {total} cells are done")

    def has(self, index: int) -> bool:
        return any(cell["index"] == index for cell in self.results.cells)

    def add(self, index: int, cell: dict[str, Any]) -> None:
        results, by_rank = self.results, self._group.gather(cell)
        cell = next((own for own in by_rank if "error" in own or not own["check"]["passed"]), cell)
        if len(by_rank) > 1 and "error" not in cell:
            cell = cell | {
                "ranks": [{key: own[key] for key in ("samples", "profile") if key in own} for own in by_rank]
            }
        results.cells = sorted([*results.cells, {"index": index} | cell], key=lambda cell: cell["index"])
        rate_against(results.machine, results.measured)
        if len(results.cells) == self.total:
            results.unfinished = None
            self._finish()
        elif self._draft and (len(results.cells) <= ALWAYS_SAVED or time.monotonic() >= self._next_save):
            started = time.monotonic()
            results.save(self._draft)
            self._next_save = started + (time.monotonic() - started) / SAVING_SHARE

    def _finish(self) -> None:
        replaces_a_file = self._draft not in (None, self._path)
        # A run in which nothing worked, perhaps for a typing error, replaces no earlier results.
        if self._path and (self.results.measured or not replaces_a_file):
            self.results.save(self._path)
        if self._draft and replaces_a_file and is_first_rank():
            self._draft.unlink(missing_ok=True)

    def _unfinished_in(self, path: Path | None) -> Results | None:
        """This very sweep's earlier cells."""
        try:
            earlier = Results.read(path) if path and path.is_file() else None
        except FileError:
            return None
        return earlier if earlier and earlier.unfinished == self.results.unfinished else None
