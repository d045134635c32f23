"""The result file: format 1, described in docs/files.md."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lamina
from lamina.errors import FileError, LaminaError, first_line
from lamina.utils.files.text import read_stored
from lamina.utils.files.writing import write_json

FORMAT = 1
MAX_CELLS = 10_000
SAME_MACHINE = ("device", "name", "isa", "threads")
KINDS = ("bench", "layers", "plan", "eval")


def current_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers")}
    return {"lamina": lamina.__version__, "python": platform.python_version(), **libraries}


@dataclass
class Results:
    kind: str
    machine: dict[str, Any]
    cells: list[dict[str, Any]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=current_versions)
    unfinished: str | None = None  # While cells are missing: a digest of the sweep, by which it is resumed.

    @property
    def measured(self) -> list[dict[str, Any]]:
        return [cell for cell in self.cells if "error" not in cell]

    @property
    def failed_checks(self) -> list[dict[str, Any]]:
        return [cell for cell in self.cells if not cell.get("check", {}).get("passed", True)]

    def save(self, path: Path) -> None:
        write_json(
            path, {"format": FORMAT} | {name: part for name, part in vars(self).items() if part not in (None, {})}
        )

    @classmethod
    def read(cls, path: Path) -> "Results":
        content = read_stored(path, FORMAT)
        cells = content.get("cells")
        if content.get("kind") == "eval":  # Quality does not depend on the machine.
            content.setdefault("machine", {})
        if (
            content.get("format") != FORMAT
            or content.get("kind") not in KINDS
            or not all(isinstance(content.get(name), dict) for name in ("machine", "versions"))
            or not (isinstance(cells, list) and cells and all(map(_is_cell, cells)))
        ):
            raise FileError(f"{path} is not a result file; give one that bench, layers, plan or eval wrote with --json")
        return cls(content["kind"], content["machine"], cells, content["versions"], content.get("unfinished"))


def _is_cell(cell: Any) -> bool:
    if not isinstance(cell, dict) or "settings" not in cell or not ("error" in cell or "metrics" in cell):
        return False
    parts = ("settings", "inactive", "metrics", "samples", "check", "profile")
    return all(isinstance(cell.get(part, {}), dict) for part in parts)


@contextmanager
def readable(*paths: Path) -> Iterator[None]:
    """Around work on files' cells, which may have been edited by hand."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        if isinstance(error, LaminaError):
            raise
        names = " or ".join(map(str, paths))
        raise FileError(
            f"{names} has a missing or invalid field ({first_line(error)}); run the benchmark again"
        ) from None
