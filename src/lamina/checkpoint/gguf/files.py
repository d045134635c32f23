"""Finds a GGUF model's files, on disk or on the hub, and reads their headers without downloading them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from lamina.checkpoint.gguf.header import ReadBytes, TensorInfo, read_header
from lamina.checkpoint.hub import Repository
from lamina.checkpoint.readers import damaged
from lamina.errors import CheckpointError, first_line

SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)


@dataclass(eq=False)
class Part:
    """One file. It has a path once it is on disk."""

    name: str
    size: int
    read: ReadBytes
    path: Path | None = None

    @classmethod
    def on_disk(cls, path: Path) -> "Part":
        try:
            return cls(str(path), path.stat().st_size, partial(_read_bytes, path), path)
        except OSError as error:
            raise damaged(path, first_line(error)) from None


class GgufModel:
    def __init__(self, name: str, parts: Sequence[Part], repository: Repository | None = None) -> None:
        self.name = name  # as the user gave it
        self._parts = parts
        self._repository = repository
        headers = [read_header(part.name, part.size, part.read) for part in parts]
        self.metadata: dict[str, Any] = headers[0].metadata
        self.tensors: dict[str, tuple[Part, TensorInfo]] = {}
        for index, (part, header) in enumerate(zip(parts, headers, strict=True)):
            place = (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1)
            if place != (index, len(parts)) or self.tensors.keys() & header.tensors:
                raise CheckpointError(
                    f"{part.name} is not file {index + 1} of {len(parts)}, as its name says; "
                    "keep the names that a split model's files were given, such as NAME-00001-of-00002.gguf"
                )
            self.tensors |= {tensor_name: (part, info) for tensor_name, info in header.tensors.items()}
        if self.metadata.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise damaged(parts[0].name, "its parts do not hold as many tensors as it says")

    @property
    def has_weights(self) -> bool:
        return all(part.path for part in self._parts)

    def fetch_weights(self) -> None:
        for part in self._parts:
            if self._repository and not part.path:
                part.path = self._repository.download(part.name)


def open_file(name: str) -> GgufModel:
    """Any file of a split model stands for all of them."""
    path = Path(name).expanduser()
    return GgufModel(name, [Part.on_disk(path.with_name(part)) for part in _part_names(path.name)])


def open_on_hub(name: str, repository: Repository, tag: str) -> GgufModel:
    """A complete copy in the hub's cache is used without asking the hub."""
    snapshot = repository.cached_snapshot()
    if snapshot:
        cached = _first_parts([file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")], tag)
        paths = [snapshot / part for part in _part_names(cached[0])] if len(cached) == 1 else []
        if paths and all(path.is_file() for path in paths):
            return GgufModel(name, [Part.on_disk(path) for path in paths])
    sizes = repository.file_sizes()
    chosen = _first_parts(list(sizes), tag)
    if len(chosen) != 1:
        on_offer = ", ".join(PurePosixPath(file).name for file in chosen or _first_parts(list(sizes), ""))
        problem = f"several GGUF files for {tag}" if chosen else f"no GGUF file for {tag}"
        way_out = f"after the colon, name one of {on_offer:.600}" if on_offer else "drop the colon and what follows"
        raise CheckpointError(f"{repository.name} has {problem}; {way_out}")
    names = _part_names(chosen[0])
    if missing := [file for file in names if file not in sizes]:
        raise CheckpointError(f"{repository.name} lacks {missing[0]}; choose another type")
    return GgufModel(name, [Part(file, sizes[file], partial(repository.read, file)) for file in names], repository)


def _first_parts(files: list[str], tag: str) -> list[str]:
    """The models whose names end in the tag or, failing that, have it as a word. Vision projectors are not models."""
    models = sorted({_part_names(file)[0] for file in files if file.lower().endswith(".gguf") and "mmproj" not in file})
    word = r"(^|[-./])" + re.escape(tag.lower().removesuffix(".gguf")) if tag else ""
    for pattern in (rf"{word}(-\d{{5}}-of-\d{{5}})?\.gguf$", rf"{word}[-./]"):
        if found := [file for file in models if re.search(pattern, file.lower())]:
            return found
    return []


def _part_names(name: str) -> list[str]:
    split = SPLIT_NAME.fullmatch(name)
    if not split or not int(split[3]):
        return [name]
    return [f"{split[1]}-{number:05}{name[split.end(2) :]}" for number in range(1, int(split[3]) + 1)]


def _read_bytes(path: Path, offset: int, count: int) -> bytes:
    try:
        with path.open("rb") as stream:
            stream.seek(offset)
            return stream.read(count)
    except OSError as error:
        raise damaged(path, first_line(error)) from None
