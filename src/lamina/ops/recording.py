"""A tape that is recorded once and then replayed: a CUDA graph for the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.tape import Batch, check_bounds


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
            check_bounds(indices[:live], limit)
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
