"""What a model asks of wherever its tensors come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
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

    def index(self, start: int, stop: int) -> tuple[Any, ...]:
        """Of some of its rows."""
        index = (slice(None), slice(start, stop)) if self.transposed else (slice(start, stop),)
        return (self.stack[0], *index) if self.stack else index


class TensorSource(ABC):
    names: Collection[str] = ()  # of the tensors that it holds; a random source holds none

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

        def read(start: int, stop: int) -> Tensor:
            block = stored.read(view.index(start, stop))
            return block.T if view.transposed else block

        return LazyTensor.of_floats(view.rows, view.columns, stored.dtype, read, (name.removesuffix(".weight"),))

    def has_prefix(self, prefix: str) -> bool:
        return False

    def rename(self, rename: Callable[[str], str]) -> None:  # noqa: B027
        """For a family whose checkpoints use more than one set of names."""

    def skip(self, is_skipped: Callable[[str], bool]) -> None:  # noqa: B027
        """Says which tensors the model leaves out on purpose, so that they do not count as unused."""

    def unused_names(self) -> list[str]:
        return []
