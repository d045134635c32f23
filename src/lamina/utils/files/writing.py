"""Atomic writes, by the first rank alone."""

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
    """Before a run: each output can be written, and would replace neither an input nor another output."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken and not is_stream(path):
            raise FileError(f"the output would overwrite {path}, which this command also uses; choose another name")
        taken.add(os.path.realpath(path))
        check_writable(path)


def check_writable(path: Path) -> None:
    """Makes the file's folder, and finds out before a long run whether its result could be saved."""
    if not is_first_rank():
        return
    try:
        if path.is_dir():
            raise FileError(f"{path} is a folder; give the name of a file")
        if path.exists() and not os.access(path, os.W_OK):  # Renaming over it would work, against its owner's wish.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if not is_stream(path):
            target = Path(os.path.realpath(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            with _sibling(target) as probe:
                probe.write_bytes(b"\n")  # A full disk still takes an empty file.
    except OSError as error:
        raise _unwritable(path, error) from None


def write_text(path: Path, text: str) -> None:
    """Whatever happens, the file has either its old content or all of the new."""
    if not is_first_rank():
        return
    data = text.encode(errors="replace")
    check_writable(path)
    try:
        if _is_standard_output(path):  # Opening it anew would empty a file that the shell is appending to.
            sys.stdout.flush()
            with os.fdopen(os.dup(1), "wb") as stream:
                stream.write(data)
        elif is_stream(path):
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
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


def _replace(path: Path, data: bytes) -> None:
    with _sibling(path) as temporary:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)


@contextmanager
def _sibling(path: Path) -> Iterator[Path]:
    temporary = path.with_name(f".lamina-{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _unwritable(path: Path, error: OSError) -> FileError:
    return FileError(f"cannot write {path}: {error.strerror or error}; choose another path, or free some space")
