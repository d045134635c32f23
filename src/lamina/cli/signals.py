"""Ctrl-C, `kill` and a closed terminal all unwind a command, so that it tidies its files and the screen."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Each raises KeyboardInterrupt. Gives the list of those that have arrived."""
    caught: list[int] = []

    def interrupt(number: int, _: object) -> None:
        caught.append(number)
        if number != signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # A second one ends even a long native call.
        raise KeyboardInterrupt

    # torchrun ends its ranks with SIGTERM, which must reach one that is waiting in a collective.
    alone = os.environ.get("WORLD_SIZE", "1") == "1"
    wanted = [signal.SIGINT, *[signal.SIGTERM, signal.SIGHUP] * alone]
    before = {
        number: signal.signal(number, interrupt)
        for number in (wanted if threading.current_thread() is threading.main_thread() else ())
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)  # nohup's choice stands.
    }
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
