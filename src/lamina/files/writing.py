"""Atomic writes, by the first rank alone."""

import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from lamina.errors import FileError
from lamina.startup import is_first_rank


def check_writable(path: Path) -> None:
    """Makes the file's folder, and finds out before a long run whether its result could be saved."""
    if not is_first_rank():
        return
    if path.is_dir():
        raise FileError(f"{path} is a folder; give the name of a file")
    if _is_stream(path):
        return
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        probe = _sibling(path.resolve())
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise _unwritable(path, error) from None


def write_text(path: Path, text: str) -> None:
    """Whatever happens, the file has either its old content or all of the new."""
    if not is_first_rank():
        return
    data = text.encode(errors="replace")
    check_writable(path)
    try:
        if _is_stream(path):
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise _unwritable(path, error) from None


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def _replace(path: Path, data: bytes) -> None:
    temporary = _sibling(path)
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def _sibling(path: Path) -> Path:
    return path.with_name(f".lamina-{secrets.token_hex(4)}.tmp")


def _unwritable(path: Path, error: OSError) -> FileError:
    return FileError(f"cannot write {path}: {error.strerror or error}; choose another path, or free some space")
