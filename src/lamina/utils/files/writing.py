"""Atomic file writes. Under torchrun, only rank 0 writes."""

import errno
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lamina.errors import FileError
from lamina.utils.startup import is_first_rank


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Refuses an output that cannot be written, or that would overwrite an input or another output."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken and not is_stream(path):
            raise FileError(f"the output would overwrite {path}, which this command also uses; choose another name")
        taken.add(os.path.realpath(path))
        check_writable(path)


def check_writable(path: Path) -> None:
    """Creates the file's folder and tries a write there, so that a long run does not end in a failed save."""
    if not is_first_rank():
        return
    try:
        if path.is_dir():
            raise FileError(f"{path} is a folder; give the name of a file")
        if path.exists() and not os.access(path, os.W_OK):  # A rename would replace even a read-only file.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if not is_stream(path):
            target = Path(os.path.realpath(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            with _temporary_beside(target) as probe:
                probe.write_bytes(b"\n")  # Creating an empty file succeeds even on a full disk.
    except OSError as error:
        raise _unwritable(path, error) from None


def write_text(path: Path, text: str) -> None:
    """Atomic: the file has either its old content or all of the new."""
    if not is_first_rank():
        return
    data = text.encode(errors="replace")
    check_writable(path)
    try:
        if _is_standard_output(path):  # Reopening it would truncate a file that the shell is appending to.
            sys.stdout.flush()
            with os.fdopen(os.dup(1), "wb") as stream:
                stream.write(data)
        elif is_stream(path):
            path.write_bytes(data)
        else:
            _replace_atomically(Path(os.path.realpath(path)), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise _unwritable(path, error) from None


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def check_new_folder(path: Path) -> None:
    """So that a long run does not end in a failed save."""
    with _temporary_folder_for(path):
        pass


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Atomic: yields a folder to fill, which gets the name only once all of it is on the disk."""
    with _temporary_folder_for(path) as temporary:
        yield temporary
        for file in filter(Path.is_file, temporary.rglob("*")):
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        temporary.replace(os.path.realpath(path))


@contextmanager
def _temporary_folder_for(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    temporary = _temporary_name(target.parent)
    try:
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise FileError(f"{path} is there already; give a new or an empty folder")
        if os.path.ismount(target):  # No rename can replace it.
            raise FileError(f"{path} is a mount point; give a new folder inside it")
        temporary.mkdir(parents=True)
        yield temporary
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _temporary_name(folder: Path) -> Path:
    return folder / f".lamina-{secrets.token_hex(4)}.tmp"


def is_stream(path: Path) -> bool:
    """A pipe, a device or standard output, which must be written to and never replaced."""
    return _is_standard_output(path) or (path.exists() and not path.is_file())


def _is_standard_output(path: Path) -> bool:
    return str(path) in ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


def _replace_atomically(path: Path, data: bytes) -> None:
    with _temporary_beside(path) as temporary:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)


@contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    temporary = _temporary_name(path.parent)
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> FileError:
    return FileError(f"cannot write {path}: {error.strerror or error}; choose another path, or free some space")
