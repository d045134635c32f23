"""What a model asks of wherever its tensors come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Any], Tensor]  # Takes an index, as a tensor does, and reads only that part.


@dataclass(frozen=True)
class Normal:
    """Asks for floats. Random ones have this distribution."""

    mean: float
    std: float


@dataclass(frozen=True)
class Indices:
    """Asks for integers in [0, limit). Random ones differ within a row, if the limit allows it."""

    limit: int


@dataclass(frozen=True)
class MatrixView:
    """Where a [rows, columns] matrix lies in a stored tensor."""

    rows: int
    columns: int
    transposed: bool = False  # The checkpoint has [columns, rows].
    stack: tuple[int, int] | None = None  # It is matrix i of a stack of n, as with experts.

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        return (self.stack[1], *shape) if self.stack else shape

    def read(self, stored: StoredTensor, start: int, stop: int) -> Tensor:
        """Some of its rows."""
        index = (slice(None), slice(start, stop)) if self.transposed else (slice(start, stop),)
        block = stored.read((self.stack[0], *index) if self.stack else index)
        return block.T if self.transposed else block


class TensorSource(ABC):
    names: Collection[str] = ()  # of the tensors that it holds; a random source holds none
    keeps_dtypes = False  # Each of its float matrices has a dtype of its own, and the model has none.

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The one that most of its weights have."""

    @abstractmethod
    def open(self, name: str, shape: tuple[int, ...], content: Normal | Indices) -> StoredTensor:
        """Checks that the tensor is there with this shape, and reads nothing yet."""

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        # With this deviation, a matmul's output is as large as its input.
        stored = self.open(name, view.stored_shape, Normal(0.0, view.columns**-0.5))
        read = partial(view.read, stored)
        return LazyTensor.of_floats(view.rows, view.columns, stored.dtype, read, (name.removesuffix(".weight"),))

    def has_alike_experts(self) -> bool:
        """Whether it is known, without opening them, that a layer's experts all have the first one's formats."""
        return False

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """As it is stored, where there is such a tensor."""
        return None

    def has_prefix(self, prefix: str) -> bool:
        return False

    def rename(self, rename: Callable[[str], str]) -> None:  # noqa: B027
        """For a family whose checkpoints use more than one set of names."""

    def skip(self, is_skipped: Callable[[str], bool]) -> None:  # noqa: B027
        """Says which tensors the model leaves out on purpose, so that they do not count as unused."""

    def unused_names(self) -> list[str]:
        return []


class SourceWrapper(TensorSource):
    """Passes everything on to another source. A subclass changes some of its tensors."""

    def __init__(self, source: TensorSource) -> None:
        self.source = source
        self.names = source.names
        self.keeps_dtypes = source.keeps_dtypes

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    def open(self, name: str, shape: tuple[int, ...], content: Normal | Indices) -> StoredTensor:
        return self.source.open(name, shape, content)

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        return self.source.open_matrix(name, view)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self.source.shape_of(name)

    def has_prefix(self, prefix: str) -> bool:
        return self.source.has_prefix(prefix)

    def rename(self, rename: Callable[[str], str]) -> None:
        self.source.rename(rename)
        self.names = self.source.names

    def skip(self, is_skipped: Callable[[str], bool]) -> None:
        self.source.skip(is_skipped)

    def unused_names(self) -> list[str]:
        return self.source.unused_names()
