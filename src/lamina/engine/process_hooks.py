"""What the engines' threads must do when their process forks or ends."""

import atexit
import os
import threading
import weakref
from functools import partial
from typing import TYPE_CHECKING

from lamina.utils import host

if TYPE_CHECKING:
    from lamina.engine.worker import Worker

_workers: dict[int, "weakref.ref[Worker]"] = {}
_forking = threading.local()


class EngineThread(threading.Thread):
    """It may outlive its worker: if it holds the last reference, it is the one that frees the model."""


def register(worker: "Worker") -> None:
    # The callback is a built-in function. In a Python one, an interrupt would be swallowed.
    _workers[id(worker)] = weakref.ref(worker, partial(_workers.pop, id(worker)))


def live_workers() -> list["Worker"]:
    """One that another engine's logits_processor calls comes last: the other needs it to finish a step."""
    workers = [worker for reference in _workers.copy().values() if (worker := reference())]
    return sorted(workers, key=lambda worker: worker.serves_an_engine)


class _ExitHook:
    """Stops the threads after every exit handler, since those may use an engine or wait for a thread that does.

    `atexit` has no way to run last, but it drops its handlers only when all have run.
    """

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if not self._is_exiting:
            return
        # These are listed first, so that each has a worker that is either gone or stopped below.
        threads = [thread for thread in threading.enumerate() if isinstance(thread, EngineThread)]
        for worker in live_workers():
            worker.stop()
        for thread in threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()


def _before_fork() -> None:
    _forking.is_done = threading.Event()
    for worker in live_workers():
        worker.hold_until(_forking.is_done)
    host.end_openmp_threads()


def _after_fork_in_parent() -> None:
    _forking.is_done.set()


def _after_fork_in_child() -> None:
    for worker in live_workers():
        worker.restart_in_child()


atexit.register(_ExitHook())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
