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
    temporary = path.with_name(f".lamina-{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> FileError:
    return FileError(f"cannot write {path}: {error.strerror or error}; choose another path, or free some space")
