"""Runs ops on the native kernels, one by one or in batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from lamina.ops import native
from lamina.ops.arena import Arena
from lamina.ops.dispatch import Op, executing, executor


class Describable(Protocol):
    """Memory that outlives a step, such as a matrix or a cache's keys."""

    @property
    def data(self) -> Tensor: ...

    def describe(self, tape: "Tape") -> Any: ...


_descriptions: WeakKeyDictionary[Describable, tuple[int, Any]] = WeakKeyDictionary()


class Tape:
    """Runs each op as it is called, on the first `live` of its tokens. This base class keeps nothing."""

    def __init__(self, kernels: native.Kernels, arena: Arena | None = None) -> None:
        self.kernels = kernels
        self._entries = native.lib.Tape(kernels.isa, kernels.threads)
        self._arena = arena or Arena()
        self.checks: set[Callable[[], None]] = set()  # Kernels cannot raise, so these ask afterwards.
        self._live = 2**62
        self._bounds: dict[tuple[int, int, int], memoryview] = {}  # (address, limit, count): indices

    @contextmanager
    def running(self) -> Iterator[None]:
        with executing(self):
            yield

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = executor.set(None)  # A reference that uses other ops gets their references.
        try:
            result = op.native(self, *args, **kwargs) if op.native else None
            return self._call_reference(op, args, kwargs) if result is None else result
        finally:
            executor.reset(token)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._arena.empty(shape, dtype)

    def address(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32, strided: int = 0) -> int:
        """A checked tensor's address for a kernel, or null."""
        if tensor is None:
            return 0
        native.check_tensor(tensor, shape, dtype, strided)
        return tensor.data_ptr()

    def described(self, thing: Describable) -> Any:
        """Its struct for the kernels, which is checked and built only once."""
        address, entry = _descriptions.get(thing, (None, None))
        if address != thing.data.data_ptr():
            _, entry = _descriptions[thing] = thing.data.data_ptr(), thing.describe(self)
        return entry

    def indices(self, tensor: Tensor, tokens: int, limit: int) -> int:
        """The address of one int32 per token, each of which must lie in [0, limit) whenever the tape runs."""
        address = self.address(tensor, tokens, dtype=torch.int32)
        if (address, limit, tokens) not in self._bounds:
            indices = tensor.numpy().view(np.uint32).data  # Negative ones become huge.
            check_bounds(indices[: self._live], limit)
            self._checked(address, limit, indices)
        return address

    def _checked(self, address: int, limit: int, indices: memoryview) -> None:
        """This tape runs at once, so the next op must look again."""

    def add(self, entry: Any) -> None:
        self._entries.clear()
        entry.add_to(self._entries)
        self._run_entries(range(1))

    def _run_entries(self, entries: range, timed: bool = False) -> list[float]:
        """When `timed`, returns each one's seconds."""
        seconds = self._entries.run(entries.start, entries.stop, self._live, timed)
        for check in self.checks:
            check()
        return seconds

    def _call_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.reference(*args, **kwargs)
        return result.contiguous() if isinstance(result, Tensor) else result


class Batch(Tape):
    """Holds its ops back, and runs them together when their results are needed.

    Between kernels, Python would find its own code and data gone from the CPU's caches, and run several times slower.
    """

    def __init__(self, kernels: native.Kernels, arena: Arena | None = None) -> None:
        super().__init__(kernels, arena)
        self._referenced: list[Tensor | Describable] = []
        self._done = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running():
            yield
        self._catch_up()

    def address(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32, strided: int = 0) -> int:
        if tensor is not None and not self._arena.owns(tensor):
            self._referenced.append(tensor)
        return Tape.address(self, tensor, *shape, dtype=dtype, strided=strided)

    def described(self, thing: Describable) -> Any:
        if not self._arena.owns(thing.data):
            self._referenced.append(thing)
        return Tape.described(self, thing)

    def add(self, entry: Any) -> None:
        entry.add_to(self._entries)

    def _checked(self, address: int, limit: int, indices: memoryview) -> None:
        self._bounds[address, limit, len(indices)] = indices

    def _catch_up(self) -> None:
        waiting, self._done = range(self._done, len(self._entries)), len(self._entries)
        if waiting:
            self._run_entries(waiting)

    def _call_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._catch_up()
        return super()._call_reference(op, args, kwargs)


def check_bounds(indices: memoryview, limit: int) -> None:
    """Not by NumPy: each step has flushed its code from the CPU's caches."""
    if max(indices) >= limit:
        native.check(False, f"indices from 0 to {limit - 1}")
