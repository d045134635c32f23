"""The thread that turns an engine's loop, and how callers reach it.

The loop has a thread of its own because Lamina is a guest in the process. Signals reach only the main thread, so an
interrupt never lands inside a step that others share. PyTorch's modes are per thread, so neither side sees the
other's. Callers touch only `SimpleQueue`s, whose operations no interrupt can leave half done.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch

from lamina.engine import process_hooks
from lamina.engine.loop import EngineLoop
from lamina.engine.request import Call, Output, Request
from lamina.engine.wakeups import Wakeups, wake
from lamina.errors import LaminaError, UsageError
from lamina.utils import host

Result = TypeVar("Result")
Command = Callable[[], object]
SIGNAL_CHECK_SECONDS = 0.1  # A signal that the system delivers to another thread does not wake the main one.


class Worker:
    """With `inline`, there is no thread: a caller that waits runs the steps itself.

    That is for ranks, which must all make the same steps, and for measuring what a step allocates.
    """

    def __init__(self, loop: EngineLoop, inline: bool = False) -> None:
        self.inline = inline
        self._loop = loop
        self.serves_an_engine = False
        self._is_stopped = False
        self._refusal: str | None = None
        self._forget_thread()
        process_hooks.register(self)

    def turn(self) -> AbstractContextManager[Any]:
        """Around all of a call that does not return between steps. Inline, calls from several threads take turns."""
        if self._refusal:
            raise LaminaError(self._refusal)
        if self._working_thread == threading.get_ident():
            raise UsageError("a logits_processor cannot call the engine that it runs in; load a second one")
        if isinstance(threading.current_thread(), process_hooks.EngineThread):
            self.serves_an_engine = True
        return self._inline_lock if self.inline else nullcontext()

    def submit(self, call: Call) -> None:
        self._post(partial(self._loop.add, call))

    def cancel(self, call: Call) -> None:
        """It does not wait for a step that is under way."""
        self._post(partial(self._loop.end, call))

    def watch(self, call: Call, reader: object) -> None:
        """The call ends when its reader is dropped."""
        call.reader = weakref.ref(reader)

    def allow(self, call: Call, pause_lengths: dict[Request, int]) -> None:
        """Lets some of its requests go on to these lengths."""
        for request, length in pause_lengths.items():
            request.pause_length = length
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
            with self._inline_lock, self._working():
                while call.outputs.empty():
                    if not self._guarded(self._step) and call.outputs.empty():
                        raise RuntimeError("the engine has nothing to run for this call")
        return _unwrapped(_wait_for(call.outputs))

    async def call_async(self, function: Callable[[], Result]) -> Result:
        """Off the event loop. Not inline, though: ranks must do everything in the same order."""
        return function() if self.inline else await asyncio.to_thread(function)

    async def receive_async(self, call: Call) -> Output:
        if self.inline:
            await asyncio.sleep(0)
            return self.receive(call)
        arrived = asyncio.Event()
        call.wake = partial(self._wake, asyncio.get_running_loop(), arrived)
        while True:
            with suppress(Empty):
                output = call.outputs.get_nowait()
                break
            await arrived.wait()
            arrived.clear()
        return _unwrapped(output)

    def stop(self) -> None:
        """Lets a step finish. A thread that is still in native code when Python ends would abort the process.

        Daemon threads that wait for an answer are left waiting: an error would print their tracebacks.
        """
        self._is_stopped = True
        self._inbox.put(_nothing)
        self._thread_lock.acquire()

    def hold_until(self, event: threading.Event) -> None:
        """Returns once the thread is between two steps, so that a fork's child gets a loop that is whole."""
        is_running = (self._has_thread or self._thread_lock.locked()) and not self._is_stopped
        if is_running and self._working_thread != threading.get_ident():
            held: SimpleQueue[None] = SimpleQueue()

            def wait() -> None:
                held.put(None)
                event.wait()

            self._inbox.put(wait)
            held.get()

    def restart_in_child(self) -> None:
        """Only the forking thread lives on, so the calls in flight have lost their readers, or are the parent's."""
        has_work = self._loop.calls or not self._inbox.empty()
        self._forget_thread()
        runner = self._loop.runner
        if not runner.backend.is_host or runner.model.group.world_size > 1:
            self._refusal = "an engine on a GPU or on several ranks cannot be used after a fork; load it in the child"
        elif has_work:
            self._loop.reset(LaminaError("this call began before the process was forked; make it again"))

    def _forget_thread(self) -> None:
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._wakeups = Wakeups()
        self._has_thread = False
        self._thread_lock = threading.Lock()  # The thread holds it for life, so that there is never a second.
        self._inline_lock = threading.RLock()
        self._working_thread: int | None = None

    def _post(self, command: Command) -> None:
        if self._is_stopped and threading.current_thread() is threading.main_thread():
            self.inline = True  # for a destructor, while Python ends
        if self.inline:
            with self._inline_lock, self._working():
                self._guarded(command)
            return
        self._inbox.put(command)
        if not (self._has_thread or self._is_stopped):
            # The thread holds the worker weakly. When the engine is dropped, the dead reference wakes it to end.
            arguments = weakref.ref(self, self._inbox.put), self._inbox, self._thread_lock
            process_hooks.EngineThread(target=_serve, args=arguments, name="lamina", daemon=True).start()
            self._has_thread = True

    def _work(self, command: Command) -> None:
        """Runs steps until there is nothing to do, and before each all the commands that have come."""
        with self._working():
            self._guarded(command)
            while True:
                while not self._inbox.empty():
                    self._guarded(self._inbox.get())
                if self._is_stopped or not self._guarded(self._step):
                    return

    def _step(self) -> bool:
        return self._loop.step()

    def _guarded(self, action: Callable[[], object]) -> object:
        try:
            return action()
        except BaseException as error:
            self._loop.reset(error)
            if self.inline:
                raise
            return None
        finally:
            self._wakeups.send()

    def _wake(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        if self._working_thread == threading.get_ident():
            self._wakeups.add(loop, event)
        else:
            wake(loop, [event])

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


def _serve(reference: "weakref.ref[Worker]", inbox: SimpleQueue[Command], lock: "threading.Lock") -> None:
    if not lock.acquire(blocking=False):
        return
    try:
        while _serve_one(reference, inbox.get()):
            pass
    finally:
        lock.release()


def _serve_one(reference: "weakref.ref[Worker]", command: Command) -> bool:
    """Returns whether to go on. Between two calls, no variable keeps the worker alive."""
    worker = reference()
    if worker is None:
        return False
    worker._work(command)
    return not worker._is_stopped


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
