"""Where tensors come from: a checkpoint's files, or a seeded generator. Both hand them over in parts."""

import bisect
import math
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lamina.checkpoint.fp8 import DEFAULT_BLOCK, SCALE_SUFFIXES, Scales
from lamina.checkpoint.hub import Location
from lamina.checkpoint.lazy import LazyTensor
from lamina.errors import CheckpointError, first_line
from lamina.ops.kv_formats import FP8

Reader = Callable[[Any], Tensor]  # Takes an index, as for a tensor, and reads only that part.

FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
INTEGER_DTYPES = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}


@dataclass(frozen=True)
class Spread:
    """What a random stand-in for a tensor should look like."""

    mean: float
    std: float


@dataclass(frozen=True)
class Indices:
    """Asks for integers in [0, limit). In a random stand-in, those of a row differ if the limit allows it."""

    limit: int


class Source(ABC):
    names: Collection[str] = ()  # of the tensors that it holds, if it holds any

    @abstractmethod
    def open(self, name: str, shape: tuple[int, ...], spread: Spread | Indices) -> Reader:
        """Checks that the tensor is there with this shape, and reads nothing yet."""

    def has_under(self, prefix: str) -> bool:
        return False

    def rename(self, rename: Callable[[str], str]) -> None:  # noqa: B027
        """For a family whose checkpoints use more than one set of names."""

    def is_fp8(self, name: str) -> bool:
        return False

    def fp8_scales(self, name: str, matrix: int | None) -> LazyTensor | None:
        """With which the values that `open` reads become exactly the stored codes again."""
        return None


@dataclass(frozen=True)
class _Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # the file's own word, for one that PyTorch may lack
    read: Reader


class Checkpoint(Source):
    def __init__(self, location: Location, fp8_block: tuple[int, int] = DEFAULT_BLOCK) -> None:
        self._name, self._fp8_block = location.name, fp8_block
        self._scales: dict[str, Scales] = {}
        self._tensors: dict[str, _Stored] = {}
        files = location.weight_files()
        if not files:
            raise CheckpointError(
                f"{location.name} has no model.safetensors or pytorch_model.bin; "
                "add its weights, or set weights to random"
            )
        for file in files:
            try:
                self._tensors |= _index_pickle(file) if file.suffix == ".bin" else _index_safetensors(file)
            except Exception as error:  # A damaged pickle can raise nearly anything.
                raise _damaged(file, error) from None
        self.rename(str)

    def rename(self, rename: Callable[[str], str]) -> None:
        self._tensors = {rename(name): stored for name, stored in self._tensors.items()}
        self.names, self._sorted_names = self._tensors.keys(), sorted(self._tensors)

    def has_under(self, prefix: str) -> bool:
        index = bisect.bisect_left(self._sorted_names, prefix)
        return index < len(self.names) and self._sorted_names[index].startswith(prefix)

    def is_fp8(self, name: str) -> bool:
        return name in self._scales

    def fp8_scales(self, name: str, matrix: int | None) -> LazyTensor | None:
        return self._scales[name].by_chunk(matrix or 0) if self.is_fp8(name) else None

    @property
    def dtype(self) -> torch.dtype:
        """The one that most weights have."""
        counts: Counter[torch.dtype] = Counter({torch.float32: 0})
        for stored in self._tensors.values():
            if isinstance(stored.dtype, torch.dtype) and stored.dtype in FLOAT_DTYPES.values():
                counts[stored.dtype] += math.prod(stored.shape)
        return counts.most_common(1)[0][0]

    def open(self, name: str, shape: tuple[int, ...], spread: Spread | Indices) -> Reader:
        stored = self._tensors.get(name)
        if stored is None:
            problem = f"lacks the tensor {name}"
        elif stored.shape != shape:
            problem = f"has {name} as {list(stored.shape)}, but its config implies {list(shape)}"
        elif isinstance(spread, Indices):
            if stored.dtype in INTEGER_DTYPES.values() and _within(stored.read(slice(None)), spread.limit):
                return stored.read
            problem = f"has values in {name} that are not integers from 0 to {spread.limit - 1}"
        elif stored.dtype == FP8 and len(shape) > 1:
            if scales := self._find_scales(name, shape):
                return lambda index: stored.read(index).float() * scales.at(index)
            problem = f"has {name} in fp8, without scales that fit it"
        elif stored.dtype not in FLOAT_DTYPES.values():
            problem = f"has {name} as {stored.dtype}, not as 16- or 32-bit floats"
        else:
            return stored.read
        raise CheckpointError(f"{self._name} {problem}; check that config.json belongs to these weights")

    def _find_scales(self, name: str, shape: tuple[int, ...]) -> Scales | None:
        for scale_name in (*(name + suffix for suffix in SCALE_SUFFIXES), name.removesuffix("weight") + "scale"):
            stored = self._tensors.get(scale_name) if name not in self._scales else None
            if stored and (scales := Scales.of(stored.read(...), shape, self._fp8_block)):
                self._scales[name] = scales
        return self._scales.get(name)


def _within(indices: Tensor, limit: int) -> bool:
    return int(indices.min()) >= 0 and int(indices.max()) < limit


def _index_safetensors(file: Path) -> dict[str, _Stored]:
    with safe_open(file, "pt") as opened:
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        return {
            name: _Stored(
                tuple(part.get_shape()),
                (FLOAT_DTYPES | INTEGER_DTYPES | {"F8_E4M3": FP8}).get(part.get_dtype(), part.get_dtype()),
                partial(_read_safetensors, file, name),
            )
            for name, part in slices.items()
        }


def _read_safetensors(file: Path, name: str, index: Any) -> Tensor:
    # Mapped anew for each part: the pages of a lasting map would stay resident, beside the packed copy.
    try:
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(name)[index]
    except (SafetensorError, OSError) as error:
        raise _damaged(file, error) from None


def _index_pickle(file: Path) -> dict[str, _Stored]:
    state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {
        name: _Stored(
            tuple(tensor.shape),
            tensor.dtype,
            tensor.detach().__getitem__,
        )
        for name, tensor in state.items()
    }


def _damaged(file: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"{file} is missing, truncated or damaged ({first_line(error)}); download it again")


class RandomTensors(Source):
    """Any tensor, seeded by its name.

    Its rows are overlapping windows on one run of normal numbers. They are as uncorrelated as fresh ones, and
    a part of any size costs only its copy.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def open(self, name: str, shape: tuple[int, ...], spread: Spread | Indices) -> Reader:
        if isinstance(spread, Indices):
            return lambda index: _random_indices(shape, spread.limit, _generator(name))[index]
        run: list[Tensor] = []  # Drawn at the first read, and gone with the reader.

        def read(index: Any) -> Tensor:
            if not run:
                generator = _generator(name)
                numbers = torch.randn(math.prod(shape[:-1]) + shape[-1] - 1, generator=generator, dtype=torch.float32)
                run.append((numbers * spread.std + spread.mean).to(self._dtype))
            strides = [math.prod(shape[dim + 1 : -1]) for dim in range(len(shape))]
            return run[0].as_strided(shape, strides)[index]

        return read


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def _random_indices(shape: tuple[int, ...], limit: int, generator: torch.Generator) -> Tensor:
    """Each row walks from a random start, in steps too short to come round to it again."""
    starts = torch.randint(limit, (*shape[:-1], 1), generator=generator)
    steps = 1 + torch.randint(max(1, limit // shape[-1]), shape, generator=generator)
    return (starts + steps.cumsum(-1)) % limit
