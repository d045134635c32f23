"""A tape that is recorded once and then replayed: a CUDA graph for the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

from lamina.backends.cpu import native
from lamina.backends.cpu.tape import Tape, check_indices
from lamina.backends.graph import Stage, run_stages
from lamina.ops.op import Op

Result = Tensor | tuple[Tensor, ...]


@dataclass(eq=False)
class PythonOp:
    """An op without a kernel, which runs between two stretches of native calls."""

    name: str
    site: Any  # for the profiler
    compute: Callable[[int], Result]  # for so many tokens
    outputs: tuple[Tensor, ...]  # at fixed addresses

    def run(self, num_tokens: int) -> None:
        self.store(self.compute(num_tokens), num_tokens)

    def store(self, result: Result, num_tokens: int) -> None:
        for output, part in zip(self.outputs, _as_tuple(result), strict=True):
            output[:num_tokens] = part


class RecordedTape(Tape):
    """Recording is itself the first run, so no step runs twice.

    `inputs` are the buffers that the caller refills between runs, all with room for the same number of tokens.
    A run may use fewer, so one recording serves every batch size up to its own, without padding.
    """

    def __init__(self, config: native.KernelConfig, inputs: Sequence[Tensor], **options: Any) -> None:
        super().__init__(config, **options)
        self.max_tokens = len(inputs[0])
        self.op_names: list[str] = []
        self.segments: list[range | PythonOp] = []
        self._input_addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        self._kept_alive += inputs

    @contextmanager
    def recording(self, num_tokens: int) -> Iterator[None]:
        self._set_num_tokens(num_tokens)
        with self.running(), _OnlyViews():
            yield

    def replay(self, num_tokens: int) -> None:
        self._set_num_tokens(num_tokens)
        for (_, limit, _), indices in self._index_checks.items():
            check_indices(indices[:num_tokens], limit)
        for segment in self.segments:
            if isinstance(segment, range):
                self._run_calls(segment)
            else:
                self._run_python(segment.site, partial(segment.run, num_tokens))

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.op_names.append(op.name)
        with _pop_mode_temporarily():  # Inside an op, any tensor work is allowed.
            return super().call(op, args, kwargs)

    def _run_composite(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _OnlyViews():
            return super()._run_composite(op, args, kwargs)

    def flush(self) -> range:
        calls = super().flush()
        if calls:
            self.segments.append(calls)
        return calls

    def _run_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.flush()
        # `compute` must not refer to the tape: a cycle would keep a dropped cache alive until the next collection.
        arg_slicers = [self._slicer(value) for value in args]
        kwarg_slicers = {name: self._slicer(value) for name, value in kwargs.items()}

        def compute(num_tokens: int) -> Any:
            sliced_args = [slicer(num_tokens) for slicer in arg_slicers]
            sliced_kwargs = {name: slicer(num_tokens) for name, slicer in kwarg_slicers.items()}
            return op.reference(*sliced_args, **sliced_kwargs)

        result = self._run_python(self._site, partial(compute, self._num_tokens))
        outputs = tuple(self.empty(self.max_tokens, *part.shape[1:], dtype=part.dtype) for part in _as_tuple(result))
        python_op = PythonOp(op.name, self._site, compute, outputs)
        python_op.store(result, self._num_tokens)
        self.segments.append(python_op)
        return outputs if isinstance(result, tuple) else outputs[0]

    def _slicer(self, value: Any) -> Callable[[int], Any]:
        """How to cut an argument down to a run's tokens. Weights and caches stay whole."""
        if isinstance(value, Tensor):
            is_activation = self._arena.owns(value) or value.untyped_storage().data_ptr() in self._input_addresses
            if is_activation:
                return lambda num_tokens: value[:num_tokens]
        return getattr(value, "first_tokens", lambda _: value)

    def _set_num_tokens(self, num_tokens: int) -> None:
        native.check(1 <= num_tokens <= self.max_tokens, f"1 to {self.max_tokens} live tokens")
        self._num_tokens = num_tokens


class TapeGraph:
    """Records its stages in its first replay."""

    def __init__(self, new_tape: Callable[[], RecordedTape], stages: Sequence[Stage], first_input: Tensor) -> None:
        self.tape: RecordedTape | None = None
        self._new_tape = new_tape
        self._run = partial(run_stages, stages, first_input)

    def replay(self, num_tokens: int) -> Tensor:
        if self.tape:
            self.tape.replay(num_tokens)
        else:
            tape = self._new_tape()
            with tape.recording(num_tokens):
                self._output = self._run()
            self.tape = tape  # Only now: an interrupted recording is never replayed.
        return self._output


def _as_tuple(result: Result) -> tuple[Tensor, ...]:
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
            if _as_tuple(result)[0].untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
                return result
        raise RuntimeError(f"`{name}` works on a tensor outside any op, so it cannot be recorded; move it into an op")


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple | list):
        return any(_holds_tensor(item) for item in value)
    return isinstance(value, Tensor)
