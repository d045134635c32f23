"""An op is a PyTorch reference and, where it pays, a native kernel. The open tape, if any, decides which runs."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Executor(Protocol):
    def call(self, op: "Op[..., Any]", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


executor: ContextVar[Executor | None] = ContextVar("executor", default=None)


@contextmanager
def executing(new: Executor | None) -> Iterator[None]:
    token = executor.set(new)
    try:
        yield
    finally:
        executor.reset(token)


class Op(Generic[P, R]):
    """Decorates a reference. The first dimension of every activation, in and out, counts tokens."""

    def __init__(self, reference: Callable[P, R]) -> None:
        functools.update_wrapper(self, reference)
        self.name = reference.__name__
        self.reference = reference
        self.native: Callable[..., R | None] | None = None

    def kernel(self, native: Callable[..., R | None]) -> Callable[..., R | None]:
        """Decorates the op's native form: it takes the tape first, and returns None for a case that it lacks."""
        self.native = native
        return native

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        current = executor.get()
        return current.call(self, args, kwargs) if current else self.reference(*args, **kwargs)


class Forms:
    """Runs some ops by other PyTorch code than their references."""

    def __init__(self, by_op: Mapping[Op[..., Any], Callable[..., Any]]) -> None:
        self.by_op = by_op

    def running(self) -> AbstractContextManager[None]:
        return executing(self)

    def call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with executing(None):
            return self.by_op.get(op, op.reference)(*args, **kwargs)
