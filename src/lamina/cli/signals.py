"""Turns SIGINT, SIGTERM and SIGHUP into an exception, so that a command cleans up its files and the terminal."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lamina.utils.startup import has_other_ranks

_caught: list[int] = []


class Terminated(KeyboardInterrupt):
    """By SIGTERM or SIGHUP. A command that goes on after Ctrl-C must still end."""


def go_on_after(interrupt: KeyboardInterrupt) -> None:
    """For a command that survives Ctrl-C, so that a later error is not taken for its doing."""
    if isinstance(interrupt, Terminated):
        raise interrupt
    _caught.clear()


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Each signal raises KeyboardInterrupt. Yields the list of those that have arrived."""
    _caught.clear()

    def interrupt(number: int, _: object) -> None:
        _caught.append(number)
        if number != signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # A second one ends even a long native call.
            raise Terminated
        raise KeyboardInterrupt

    numbers = [signal.SIGINT]
    # torchrun ends its ranks with SIGTERM, and a Python handler would not run in one that is blocked in a collective.
    if not has_other_ranks():
        numbers += [signal.SIGTERM, signal.SIGHUP]
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            # A signal that is ignored, as under nohup, or that the caller handles, is left alone.
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                previous_handlers[number] = signal.signal(number, interrupt)
    try:
        yield _caught
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
