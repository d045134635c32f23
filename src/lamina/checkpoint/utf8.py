"""Lets transformers read a checkpoint whose text files are in another Unicode encoding."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lamina.utils.files.text import read_text


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """transformers reads only UTF-8 without a byte-order mark. If a file is not that, yields a converted copy."""
    to_convert = [file for file in folder.iterdir() if _needs_converting(file)]
    if not to_convert:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for file in folder.iterdir():
            if file in to_convert:
                Path(copy, file.name).write_text(read_text(file), encoding="utf-8")
            else:
                Path(copy, file.name).symlink_to(file.absolute())
        yield Path(copy)


def _needs_converting(file: Path) -> bool:
    if file.suffix not in (".json", ".jinja") or not file.is_file():
        return False
    with file.open("rb") as stream:
        return json.detect_encoding(stream.read(4)) != "utf-8"
