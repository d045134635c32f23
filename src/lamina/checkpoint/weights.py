"""How layers get their weights. Building a model checks and sizes every tensor; `Loader.load` then reads them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from lamina.checkpoint.formats import Role
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.loader import Loader
from lamina.checkpoint.sources import Indices, Reader, Spread
from lamina.ops.collective import Sharding
from lamina.ops.matrix import PackedWeight

Built = TypeVar("Built")


@dataclass(frozen=True, eq=False)
class Weights:
    """The tensors under one prefix: `weights / "mlp" / "up_proj"`."""

    loader: Loader
    prefix: str = ""
    role: Role = "linear"

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def sharding(self) -> Sharding:
        return self.loader.sharding

    def used_as(self, role: Role) -> "Weights":
        """The role decides a matrix's storage format."""
        return replace(self, role=role)

    def renamed(self, rename: Callable[[str], str]) -> "Weights":
        self.loader.source.rename(rename)
        return self

    def has(self, name: str) -> bool:
        return self.prefix + name in self.loader.source.names

    def either(self, *names: str) -> "Weights":
        """The first of these that holds any tensor, or else the last."""
        return next(
            (self / name for name in names if self.loader.source.has_under((self / name).prefix)), self / names[-1]
        )

    def base(self, name: str) -> "Weights":
        """The model's body: under `name`, or right here in a checkpoint that was saved without a head."""
        body, source = self.either(f"{name}.language_model", name), self.loader.source
        return self if source.names and not source.has_under(body.prefix) else body

    def layers(self, name: str, count: int, build: Callable[["Weights", int], Built]) -> list[Built]:
        loader = self.loader
        loader.in_layer = True
        built = [build(self / name / index, index) for index in loader.only_layers or range(count)]
        loader.in_layer = False
        return built

    def small(self, name: str, *shape: int, mean: float = 0.0) -> Tensor:
        """A norm's weight, a bias or the like: read at once, as float32. A random one lies around `mean`."""
        tensor = self._open(name, shape, Spread(mean, 0.05))(slice(None))
        return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def indices(self, name: str, *shape: int, limit: int) -> Tensor:
        """A table of integers in [0, limit): read at once, and kept as int32."""
        return self.keep(self._open(name, shape, Indices(limit))(slice(None)).to(torch.int32, copy=True))

    def rows(
        self, name: str, outputs: int, inputs: int, transposed: bool = False, of: tuple[int, int] | None = None
    ) -> LazyTensor:
        """`transposed` says that the checkpoint has [inputs, outputs]; `of`, that this is matrix i of a stack of n."""
        shape = (*(of or ())[1:], *((inputs, outputs) if transposed else (outputs, inputs)))
        stored = self._open(name, shape, Spread(0.0, inputs**-0.5))  # A product then keeps its input's size.

        def read(start: int, stop: int) -> Tensor:
            index: tuple[Any, ...] = (*(of or ())[:1], *[slice(None)] * transposed, slice(start, stop))
            return stored(index).T if transposed else stored(index)

        rows = LazyTensor(outputs, inputs, read, ((self.prefix + name).removesuffix(".weight"),))
        fp8_scales = None if transposed else self.loader.source.fp8_scales(self.prefix + name, of and of[0])
        return self.loader.formats.assign(rows, self.role, self.loader.source.is_fp8(self.prefix + name), fp8_scales)

    def keep(self, tensor: Tensor) -> Tensor:
        """Counts a small tensor among the model's weights."""
        self.loader.count(tensor.nbytes)
        return tensor

    def matrix(self, rows: LazyTensor) -> PackedWeight:
        """The matrix that `Loader.load` will fill with these rows."""
        return self.loader.promise(rows)

    def _open(self, name: str, shape: tuple[int, ...], spread: Spread | Indices) -> Reader:
        self.loader.used.add(self.prefix + name)
        return self.loader.source.open(self.prefix + name, shape, spread)
