"""Tells asyncio tasks, from another thread, that their outputs have come."""

import asyncio
from collections import defaultdict
from contextlib import suppress


class Wakeups:
    """Waking an event loop is a system call, after which it takes the GIL. So a step does that once, at its end."""

    def __init__(self) -> None:
        self._due = defaultdict[asyncio.AbstractEventLoop, list[asyncio.Event]](list)

    def add(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due[loop].append(event)

    def send(self) -> None:
        while self._due:
            wake(*self._due.popitem())


def wake(loop: asyncio.AbstractEventLoop, events: list[asyncio.Event]) -> None:
    def set_all() -> None:
        for event in events:
            event.set()

    with suppress(RuntimeError):  # The event loop has been closed.
        loop.call_soon_threadsafe(set_all)
