"""An op is a PyTorch reference. While a back end's dispatcher is active, calls to it go there instead."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class OpHandler(Protocol):
    def call(self, op: "Op[..., Any]", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


active_dispatcher: ContextVar[OpHandler | None] = ContextVar("active_dispatcher", default=None)


@contextmanager
def dispatching_to(dispatcher: OpHandler | None) -> Iterator[None]:
    token = active_dispatcher.set(dispatcher)
    try:
        yield
    finally:
        active_dispatcher.reset(token)


class Op(Generic[P, R]):
    """Decorates a reference. The first dimension of every activation, in and out, counts tokens."""

    def __init__(self, reference: Callable[P, R], is_composite: bool = False) -> None:
        functools.update_wrapper(self, reference)
        self.name = reference.__name__
        self.reference = reference
        self.is_composite = is_composite

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        dispatcher = active_dispatcher.get()
        if dispatcher is None:
            return self.reference(*args, **kwargs)
        return dispatcher.call(self, args, kwargs)


def composite_op(body: Callable[P, R]) -> Op[P, R]:
    """Decorates a fusion, whose body only calls other ops. A back end may have a kernel for the whole or the parts."""
    return Op(body, is_composite=True)
