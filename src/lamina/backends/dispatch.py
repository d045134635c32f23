"""How an op reaches a back end's kernel."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

from lamina.ops.op import Op, active_dispatcher, dispatching_to

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class KernelTable(dict[Op[..., Any], Callable[..., Any]]):
    """A kernel takes its dispatcher's context, then the op's arguments. It may decline with `NotImplemented`."""

    def register(self, op: Op[..., Any]) -> Callable[[Kernel], Kernel]:
        def add(kernel: Kernel) -> Kernel:
            self[op] = kernel
            return kernel

        return add


class Profiler(Protocol):
    def site(self, op: Op[..., Any], args: tuple[Any, ...]) -> Any:
        """Says where in the model the op is being called. Its `str` names the op in a trace."""

    def record(self, sites: Sequence[Any], start: float, seconds: Sequence[float]) -> None:
        """The times of ops that ran back to back, from `start` on `time.perf_counter`."""


class MissingKernelError(RuntimeError):
    """In strict mode, an op would have fallen back to its reference."""


class Dispatcher:
    """Runs an op on its kernel. Without one, a composite op runs as its parts, and any other as its reference."""

    def __init__(
        self, kernels: KernelTable, context: Any = None, strict: bool = False, profiler: Profiler | None = None
    ) -> None:
        self.kernels = kernels
        self.strict = strict
        self.profiler = profiler
        self._context = context
        self._is_profiling = False

    def running(self) -> AbstractContextManager[None]:
        return dispatching_to(self)

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.profiler is None or self._is_profiling:  # A composite op is timed as a whole.
            return self._dispatch(op, args, kwargs)
        self._is_profiling = True
        try:
            with self._timing(self.profiler, self.profiler.site(op, args)):
                return self._dispatch(op, args, kwargs)
        finally:
            self._is_profiling = False

    def _dispatch(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kernel = self.kernels.get(op)
        token = active_dispatcher.set(None)  # The ops that a kernel or a reference calls are references.
        try:
            result = self._run_kernel(kernel, args, kwargs) if kernel else NotImplemented
            if result is not NotImplemented:
                return result
            if not op.is_composite:
                if self.strict:
                    raise MissingKernelError(f"{op.name} did not run on a kernel")
                return self._run_reference(op, args, kwargs)
        finally:
            active_dispatcher.reset(token)
        return self._run_composite(op, args, kwargs)

    def _run_kernel(self, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return kernel(self._context, *args, **kwargs)

    def _run_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op.reference(*args, **kwargs)

    def _run_composite(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op.reference(*args, **kwargs)

    @contextmanager
    def _timing(self, profiler: Profiler, site: Any) -> Iterator[None]:
        start = time.perf_counter()
        yield
        profiler.record([site], start, [time.perf_counter() - start])
