"""The thread that turns an engine's loop, and how callers reach it.

The loop has a thread of its own because Lamina is a guest in the process. Signals reach only the main thread, so an
interrupt never lands inside a step that others share. PyTorch's modes are per thread, so neither side sees the
other's. Callers touch only `SimpleQueue`s, whose operations no interrupt can leave half done.
"""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch

from lamina.engine.loop import EngineLoop
from lamina.engine.request import Call, Output
from lamina.errors import LaminaError, UsageError
from lamina.utils import host

Result = TypeVar("Result")
Command = Callable[[], object]
STOP = object()  # In an inbox, anything that is not a command makes the thread look whether it should end.
SIGNAL_CHECK_SECONDS = 0.1  # A signal that the system delivers to another thread does not wake the main one.


class Worker:
    """With `inline`, there is no thread: a caller that waits runs the steps itself.

    That is for ranks, which must all make the same steps, and for measuring what a step allocates.
    """

    def __init__(self, loop: EngineLoop, inline: bool = False) -> None:
        self.inline = inline
        self._loop = loop
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # for starting the thread, or for the loop if there is none
        self._working_thread: int | None = None
        self._refusal: str | None = None
        _workers[id(self)] = weakref.ref(self, partial(_workers.pop, id(self)))

    def turn(self) -> AbstractContextManager[Any]:
        """Around all of a call that does not return between steps. Inline, calls from several threads take turns."""
        if self._refusal:
            raise LaminaError(self._refusal)
        if self._working_thread == threading.get_ident():
            raise UsageError("a logits_processor cannot call the engine that it runs in; load a second one")
        return self._lock if self.inline else nullcontext()

    def submit(self, call: Call) -> None:
        self._post(partial(self._loop.add, call))

    def cancel(self, call: Call) -> None:
        """It does not wait for a step that is under way."""
        self._post(partial(self._loop.end, call))

    def wake(self) -> None:
        """After a paused request has been allowed to go on."""
        if not self.inline:
            self._inbox.put(_nothing)

    def run(self, function: Callable[[], Result]) -> Result:
        """Between two steps."""
        results: SimpleQueue[Any] = SimpleQueue()

        def command() -> None:
            try:
                results.put(function())
            except Exception as error:
                results.put(error)

        self._post(command)
        return _unwrapped(_wait_for(results))

    def receive(self, call: Call) -> Output:
        """Waits for the call's next output, or raises its error."""
        if self.inline:
            with self._lock, self._working():
                while call.outputs.empty():
                    if not self._guarded(self._loop.step) and call.outputs.empty():
                        raise RuntimeError("the engine has nothing to run for this call")
        return _unwrapped(_wait_for(call.outputs))

    async def receive_async(self, call: Call) -> Output:
        if self.inline:
            await asyncio.sleep(0)
            return self.receive(call)
        arrived = asyncio.Event()
        call.wake = partial(_set_from_thread, asyncio.get_running_loop(), arrived)
        while True:
            with suppress(Empty):
                output = call.outputs.get_nowait()
                break
            await arrived.wait()
            arrived.clear()
        return _unwrapped(output)

    def _post(self, command: Command) -> None:
        if _is_exiting and threading.current_thread() is threading.main_thread():
            self.inline = True  # An exit handler of the program's still gets its answer.
        if self.inline:
            with self._lock, self._working():
                self._guarded(command)
            return
        self._inbox.put(command)
        with self._lock:
            if self._thread is None and not _is_exiting:
                self._start_thread()

    def _start_thread(self) -> None:
        # The thread holds the worker weakly, so that dropping an engine frees it and ends the thread.
        reference = weakref.ref(self, self._inbox.put)
        self._thread = threading.Thread(target=_serve, args=(reference, self._inbox), name="lamina", daemon=True)
        try:
            self._thread.start()
        except BaseException:  # If it has started after all, it finds that it is not the worker's, and ends.
            self._thread = None
            self._inbox.put(STOP)
            raise

    def _work(self, command: Command) -> None:
        """Runs steps until there is nothing to do, and before each all the commands that have come."""
        with self._working():
            self._guarded(command)
            while not _is_exiting:
                while not self._inbox.empty():
                    if callable(command := self._inbox.get()):
                        self._guarded(command)
                if _is_exiting or not (self._guarded(self._loop.step) or not self._inbox.empty()):
                    return

    def _guarded(self, action: Callable[[], object]) -> object:
        try:
            return action()
        except BaseException as error:
            self._loop.reset(error)
            if self.inline:
                raise
            return None

    @contextmanager
    def _working(self) -> Iterator[None]:
        backend = self._loop.runner.backend
        outer = self._working_thread
        self._working_thread = threading.get_ident()
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                host.torch_threads(backend.threads),
                backend.device_context(),
            ):
                yield
        finally:
            self._working_thread = outer

    def _stop(self) -> None:
        """Lets a step finish. A thread that is still in native code when Python ends would abort the process."""
        if self._thread and self._thread.is_alive():
            self._inbox.put(STOP)
            self._thread.join()

    def _park(self, resume: SimpleQueue[None]) -> None:
        """Holds the thread between two steps, so that a fork's child gets a loop that is whole."""
        if self._thread and self._thread.is_alive() and self._thread is not threading.current_thread():
            parked: SimpleQueue[None] = SimpleQueue()

            def wait() -> None:
                parked.put(None)
                resume.put(resume.get())  # for the next worker

            self._inbox.put(wait)
            parked.get()

    def _restart_in_child(self) -> None:
        """Only the forking thread lives on, so the calls in flight have lost their readers, or are the parent's."""
        commands = self._inbox
        self._inbox = SimpleQueue()
        self._thread = None
        self._lock = threading.RLock()
        self._working_thread = None
        runner = self._loop.runner
        if not runner.backend.is_host or runner.model.group.world_size > 1:
            self._refusal = "an engine on a GPU or on several ranks cannot be used after a fork; load it in the child"
        elif self._loop.calls or not commands.empty():
            self._loop.reset(LaminaError("this call began before the process was forked; make it again"))


def _serve(reference: "weakref.ref[Worker]", inbox: SimpleQueue[Any]) -> None:
    while True:
        worker = reference()
        if worker is None or worker._thread is not threading.current_thread() or _is_exiting:
            return
        del worker
        command = inbox.get()
        if isinstance(command, weakref.ref):
            return
        if callable(command) and (worker := reference()):
            worker._work(command)
        del command


def _nothing() -> None:
    pass


def _wait_for(queue: SimpleQueue[Any]) -> Any:
    while True:
        with suppress(Empty):
            return queue.get(timeout=SIGNAL_CHECK_SECONDS)


def _unwrapped(output: Any) -> Any:
    if isinstance(output, BaseException):
        raise output
    return output


def _set_from_thread(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The event loop has been closed.
        loop.call_soon_threadsafe(event.set)


# The callbacks of these references are built-in functions. In a Python one, an interrupt would be swallowed.
_workers: dict[int, "weakref.ref[Worker]"] = {}
_is_exiting = False
_forking = threading.local()


def _live_workers() -> list[Worker]:
    return [worker for reference in _workers.copy().values() if (worker := reference())]


def _at_exit() -> None:
    """Daemon threads that wait for an answer are left waiting: an error would print their tracebacks."""
    global _is_exiting
    _is_exiting = True
    for worker in _live_workers():
        worker._stop()


def _before_fork() -> None:
    _forking.resume = SimpleQueue()
    for worker in _live_workers():
        worker._park(_forking.resume)
    host.end_openmp_threads()


def _after_fork_in_parent() -> None:
    _forking.resume.put(None)


def _after_fork_in_child() -> None:
    for worker in _live_workers():
        worker._restart_in_child()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
