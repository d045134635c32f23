"""Saves a sweep's cells as they finish, and picks an interrupted sweep up where it stopped."""

import hashlib
from pathlib import Path
from typing import Any

from lamina.bench.limits import rate_against
from lamina.bench.results import SAME_MACHINE, Results
from lamina.errors import FileError, notice
from lamina.ops.group import Group


class Journal:
    """Cells are numbered by their place in the sweep, and are kept in that order."""

    def __init__(self, results: Results, sweep: object, total: int, path: Path | None, group: Group) -> None:
        """`sweep` is whatever defines the cells. Its `repr` must not change between processes."""
        self.results, self.total, self._path, self._group = results, total, path, group
        self._file_is_ours = False
        identity = (sweep, [results.machine.get(name) for name in SAME_MACHINE], results.versions)
        results.unfinished = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        if earlier := group.first(self._earlier()):
            results.cells, results.machine = earlier.measured, earlier.machine  # One file has one pair of ceilings.
            notice(f"resuming {path}: {len(results.cells)} of {total} cells are done")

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
        if self._path and self._worth_saving(self._path):
            results.save(self._path)
            self._file_is_ours = True

    def _worth_saving(self, path: Path) -> bool:
        if path.is_file():  # A run in which nothing worked, perhaps for a typing error, replaces no earlier results.
            return self._file_is_ours or bool(self.results.measured)
        return not (path.exists() and self.results.unfinished)  # A pipe gets one copy, at the end.

    def _earlier(self) -> Results | None:
        try:
            earlier = Results.read(self._path) if self._path and self._path.is_file() else None
        except FileError:
            return None
        return earlier if earlier and earlier.unfinished == self.results.unfinished else None
