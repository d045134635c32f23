"""Runs ops on the native kernels, and records them for replay: a CUDA graph for the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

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
            _check_bounds(indices[: self._live], limit)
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


@dataclass(eq=False)
class PythonPiece:
    """An op without a kernel, between two pieces of tape."""

    name: str
    compute: Callable[[int], Tensor | tuple[Tensor, ...]]
    outputs: tuple[Tensor, ...]

    def deliver(self, result: Tensor | tuple[Tensor, ...], live: int) -> None:
        for output, part in zip(self.outputs, _as_tuple(result), strict=True):
            output[:live] = part


class Recording(Batch):
    """A tape that keeps its ops. Recording is itself the first run.

    `inputs` are the buffers that the caller refills between runs, all with room for the same number of tokens.
    A replay may use fewer, so one recording serves every batch size up to its own.
    """

    def __init__(self, kernels: native.Kernels, inputs: Sequence[Tensor]) -> None:
        super().__init__(kernels)
        self.capacity = len(inputs[0])
        self.names: list[str] = []  # of the ops, to show what an option has changed
        self.pieces: list[range | PythonPiece] = []
        self._inputs = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        self._referenced += inputs

    @contextmanager
    def recording(self, live: int) -> Iterator[None]:
        self._set_live(live)
        with self.running(), _OnlyViews():
            yield

    def replay(self, live: int) -> None:
        self._set_live(live)
        for (_, limit, _), indices in self._bounds.items():
            _check_bounds(indices[:live], limit)
        for piece in self.pieces:
            self._run_entries(piece) if isinstance(piece, range) else self._run_python(piece)

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.names.append(op.name)
        with _pop_mode_temporarily():  # An op may do any tensor work.
            return super().call(op, args, kwargs)

    def _catch_up(self) -> None:
        if self._done < len(self._entries):
            self.pieces.append(range(self._done, len(self._entries)))
        super()._catch_up()

    def _run_python(self, piece: PythonPiece) -> None:
        piece.deliver(piece.compute(self._live), self._live)

    def _call_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._catch_up()
        # The piece holds no reference to the tape: a cycle would keep a dropped cache alive until the next collection.
        cuts = [self._cutter(value) for value in args]
        named_cuts = {name: self._cutter(value) for name, value in kwargs.items()}

        def compute(live: int) -> Any:
            return op.reference(*(cut(live) for cut in cuts), **{name: cut(live) for name, cut in named_cuts.items()})

        first = compute(self._live)
        outputs = tuple(self.empty(self.capacity, *part.shape[1:], dtype=part.dtype) for part in _as_tuple(first))
        piece = PythonPiece(op.name, compute, outputs)
        piece.deliver(first, self._live)
        self.pieces.append(piece)
        return outputs if isinstance(first, tuple) else outputs[0]

    def _cutter(self, value: Any) -> Callable[[int], Any]:
        """How to cut an argument down to the live tokens. Weights and caches stay whole."""
        if isinstance(value, Tensor) and (
            self._arena.owns(value) or value.untyped_storage().data_ptr() in self._inputs
        ):
            return lambda live: value[:live]
        return getattr(value, "first_tokens", lambda _: value)

    def _set_live(self, live: int) -> None:
        native.check(1 <= live <= self.capacity, f"1 to {self.capacity} live tokens")
        self._live = live


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _check_bounds(indices: memoryview, limit: int) -> None:
    """Not by NumPy: each step has flushed its code from the CPU's caches."""
    if max(indices) >= limit:
        native.check(False, f"indices from 0 to {limit - 1}")


class _OnlyViews(TorchFunctionMode):
    """Refuses tensor work between ops: a replay would not repeat it, and would keep its first result for ever."""

    METADATA = frozenset({"__get__", "__len__", "dim", "numel", "size", "stride"})
    VIEWS = frozenset(
        {"__getitem__", "chunk", "flatten", "narrow", "split", "squeeze", "unbind", "unflatten", "unsqueeze", "view"}
    )

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", repr(func))
        if name in self.METADATA:
            return func(*args, **kwargs or {})
        if name in self.VIEWS and not _holds_tensor(args[1:]):
            result = func(*args, **kwargs or {})
            first = result[0] if isinstance(result, tuple) else result
            if first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
                return result
        raise RuntimeError(f"`{name}` works on a tensor outside any op, so it cannot be recorded; move it into an op")


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    return any(map(_holds_tensor, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)
