"""Lets rank 0 alone take calls, from any threads, as a server must.

Ranks must all make the same steps. So rank 0's thread broadcasts each thing that it is about to do to its loop, and the
others do the same to theirs. Planning is among those things, because it asks every rank for its free memory.
"""

import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lamina.distributed.group import ProcessGroup
from lamina.engine.loop import EngineLoop
from lamina.engine.request import Call, Request
from lamina.engine.worker import Worker
from lamina.errors import LaminaError, RankError, UsageError, first_line

HEARTBEAT_SECONDS = 0.5  # Idle ranks would otherwise time out, and a dead one would go unnoticed.
STOPPED = "the engine has stopped leading; make the call again"


class Replica:
    """What a message does, on each rank. Calls are known by their numbers."""

    def __init__(self, loop: EngineLoop, plan: Callable[..., Call]) -> None:
        self._loop = loop
        self._plan = plan
        self._calls: dict[int, tuple[Call, list[Request]]] = {}

    def plan(self, number: int, arguments: bytes) -> Call:
        call = self._plan(*pickle.loads(arguments))
        self._calls[number] = call, list(call.waiting)
        return call

    def submit(self, number: int) -> None:
        if number in self._calls:
            self._loop.add(self._calls[number][0])

    def allow(self, number: int, pause_lengths: dict[int, int]) -> None:
        if number in self._calls:
            _, requests = self._calls[number]
            for index, length in pause_lengths.items():
                requests[index].pause_length = length

    def cancel(self, number: int) -> None:
        if number in self._calls:
            call, _ = self._calls.pop(number)
            self._loop.end(call)

    def step(self) -> bool:
        has_run = self._loop.step()
        self._calls = {number: own for number, own in self._calls.items() if own[0].waiting or own[0].num_running}
        return has_run

    def stop(self) -> None:
        self._loop.reset(LaminaError(STOPPED))


class Leader(Worker):
    def __init__(self, loop: EngineLoop, group: ProcessGroup, plan: Callable[..., Call]) -> None:
        super().__init__(loop)
        self.has_lost_a_rank = threading.Event()
        self._group = group
        self._replica = Replica(loop, plan)
        self._counter = itertools.count()
        self._numbers = weakref.WeakKeyDictionary[Call, int]()
        self._error: LaminaError | None = None  # From then on nothing is broadcast.

    @contextmanager
    def leading(self) -> Iterator[None]:
        is_over = threading.Event()

        def beat() -> None:
            while not is_over.wait(HEARTBEAT_SECONDS):
                self._post(self._step)

        threading.Thread(target=beat, name="lamina heartbeat", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
            self.run(self._stop_leading)

    def plan(self, *arguments: Any) -> Call:
        try:
            pickled = pickle.dumps(arguments)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(f"an option cannot be sent to the other ranks ({first_line(error)}); drop it") from None
        number = next(self._counter)
        call: Call = self.run(partial(self._everywhere, "plan", number, pickled))
        self._numbers[call] = number
        return call

    def submit(self, call: Call) -> None:
        def add() -> None:
            try:
                self._everywhere("submit", self._numbers[call])
            except LaminaError as error:
                call.send(error)

        self._post(add)

    def cancel(self, call: Call) -> None:
        self._tell("cancel", self._numbers[call])

    def watch(self, call: Call, reader: object) -> None:
        weakref.finalize(reader, self._tell, "cancel", self._numbers[call])

    def allow(self, call: Call, pause_lengths: dict[Request, int]) -> None:
        self._tell("allow", self._numbers[call], {request.index: length for request, length in pause_lengths.items()})

    def _step(self) -> bool:
        return not self._error and self._everywhere("step")

    def _tell(self, *message: Any) -> None:
        if not self._error:
            self._post(partial(self._everywhere, *message))

    def _stop_leading(self) -> None:
        self._everywhere("stop")
        self._error = LaminaError(STOPPED)

    def _everywhere(self, name: str, *arguments: Any) -> Any:
        if self._error:
            raise self._error.with_traceback(None)
        try:
            self._group.broadcast((name, arguments))
            return getattr(self._replica, name)(*arguments)
        except Exception as error:
            if _is_refusal(name, error):
                raise
            self._error = RankError(f"the ranks are no longer in step: {first_line(error)}")
            self._loop.reset(self._error)
            self.has_lost_a_rank.set()
            raise self._error from error


def follow(loop: EngineLoop, group: ProcessGroup, plan: Callable[..., Call]) -> None:
    replica = Replica(loop, plan)
    name = ""
    while name != "stop":
        name, arguments = group.broadcast(("", ()))
        try:
            getattr(replica, name)(*arguments)
        except Exception as error:
            if not _is_refusal(name, error):
                raise


def _is_refusal(name: str, error: Exception) -> bool:
    """Every rank refuses the same calls, and goes on."""
    return name == "plan" and not isinstance(error, RankError)
