"""Runs ops on the native kernels, and records them for replay: a CUDA graph for the CPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lamina.ops import native
from lamina.ops.arena import Arena
from lamina.ops.dispatch import Op, executor


class Tape:
    """Runs each op as it is called, on the first `live` of its tokens. This base class keeps nothing."""

    def __init__(self, kernels: native.Kernels) -> None:
        self.kernels = kernels
        self._entries = native.lib.Tape(kernels.isa, kernels.threads)
        self._arena = Arena()
        self._live = 2**62
        self._bounds: dict[tuple[int, int], np.ndarray] = {}  # (address, limit): indices

    @contextmanager
    def running(self) -> Iterator[None]:
        token = executor.set(self)
        try:
            yield
        finally:
            executor.reset(token)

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

    def indices(self, tensor: Tensor, tokens: int, limit: int) -> int:
        """The address of one int32 per token, each of which must lie in [0, limit) whenever the tape runs."""
        address = self.address(tensor, tokens, dtype=torch.int32)
        indices = self._bounds[address, limit] = tensor.numpy().view(np.uint32)  # Negative ones become huge.
        _check_bounds(indices[: self._live], limit)
        return address

    def add(self, entry: Any) -> None:
        self._entries.clear()
        entry.add_to(self._entries)
        self._entries.run(0, 1, self._live, False)

    def _call_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.reference(*args, **kwargs)
        return result.contiguous() if isinstance(result, Tensor) else result


@dataclass
class _NativePiece:
    entries: Any
    begin: int
    end: int

    def __call__(self, live: int, timed: bool) -> list[float]:
        return self.entries.run(self.begin, self.end, live, timed)


@dataclass
class _PythonPiece:
    compute: Callable[[int], Tensor | tuple[Tensor, ...]]
    outputs: tuple[Tensor, ...]

    def __call__(self, live: int, timed: bool) -> list[float]:
        started = time.perf_counter()
        self.deliver(_as_tuple(self.compute(live)), live)
        return [time.perf_counter() - started] if timed else []

    def deliver(self, results: tuple[Tensor, ...], live: int) -> None:
        for output, result in zip(self.outputs, results, strict=True):
            output[:live] = result


class Recording(Tape):
    """A tape that keeps its ops. Recording is itself the first run.

    `inputs` are the buffers that the caller refills between runs, all with room for the same number of tokens.
    A replay may use fewer, so one recording serves every batch size up to its own.
    """

    def __init__(self, kernels: native.Kernels, inputs: Sequence[Tensor]) -> None:
        super().__init__(kernels)
        self.capacity = len(inputs[0])
        self.names: list[str] = []  # of each entry's op
        self._inputs = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        self._pieces: list[_NativePiece | _PythonPiece] = []
        self._referenced: list[Tensor] = list(inputs)
        self._op: Op[..., Any] | None = None

    @contextmanager
    def recording(self, live: int) -> Iterator[None]:
        self._set_live(live)
        with self.running(), _OnlyViews(unless=lambda: self._op is not None):
            yield

    def replay(self, live: int, timed: bool = False) -> list[float]:
        """When `timed`, returns the seconds of each entry in `names`."""
        self._set_live(live)
        for (_, limit), indices in self._bounds.items():
            _check_bounds(indices[:live], limit)
        return [seconds for piece in self._pieces for seconds in piece(live, timed)]

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._op = op
        try:
            return super().call(op, args, kwargs)
        finally:
            self._op = None

    def address(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32, strided: int = 0) -> int:
        if tensor is not None and not self._arena.owns(tensor):
            self._referenced.append(tensor)
        return super().address(tensor, *shape, dtype=dtype, strided=strided)

    def add(self, entry: Any) -> None:
        index = len(self._entries)
        entry.add_to(self._entries)
        self.names.append(self._op.name if self._op else type(entry).__name__)
        if self._pieces and isinstance(self._pieces[-1], _NativePiece):
            self._pieces[-1].end += 1
        else:
            self._pieces.append(_NativePiece(self._entries, index, index + 1))
        self._entries.run(index, index + 1, self._live, False)

    def _call_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The piece holds no reference to the tape: a cycle would keep a dropped cache alive until the next collection.
        cuts = [self._cutter(value) for value in args]
        named_cuts = {name: self._cutter(value) for name, value in kwargs.items()}

        def compute(live: int) -> Any:
            return op.reference(*(cut(live) for cut in cuts), **{name: cut(live) for name, cut in named_cuts.items()})

        first = compute(self._live)
        results = _as_tuple(first)
        outputs = tuple(self.empty(self.capacity, *result.shape[1:], dtype=result.dtype) for result in results)
        piece = _PythonPiece(compute, outputs)
        piece.deliver(results, self._live)
        self._pieces.append(piece)
        self.names.append(op.name)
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


def _check_bounds(indices: np.ndarray, limit: int) -> None:
    native.check(int(indices.max()) < limit, f"indices from 0 to {limit - 1}")


class _OnlyViews(TorchFunctionMode):
    """Refuses tensor work between ops: a replay would not repeat it, and would keep its first result for ever."""

    METADATA = frozenset({"__get__", "__len__", "dim", "numel", "size", "stride"})
    VIEWS = frozenset(
        {"__getitem__", "chunk", "flatten", "narrow", "split", "squeeze", "unbind", "unflatten", "unsqueeze", "view"}
    )

    def __init__(self, unless: Callable[[], bool]) -> None:
        super().__init__()
        self._excused = unless

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", repr(func))
        if name in self.METADATA or self._excused():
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
