"""Decoding with more threads than there are free cores. Linux only."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness import LARGE, SMALL, Targets, main, on_lamina, random_prompts, take_turns

import lamina

BUSY = "import time\nend = time.monotonic() + 600\nwhile time.monotonic() < end: pass"


@contextmanager
def pinned(cores: int) -> Iterator[None]:
    """Threads and processes that start inside it inherit the mask."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def against_one_thread(targets: Targets, where: str, threads: int) -> None:
    for name, model, new in (("135M", SMALL, 64), ("1.7B", LARGE, 12)):  # long enough for the system to balance them
        engines = {f"{name}, threads {count}": lamina.load(model, threads=count) for count in (1, threads)}
        turns = {own: on_lamina(engine, random_prompts(1, 32), new) for own, engine in engines.items()}
        one, many = take_turns(turns, 5).values()
        targets.at_least(f"{name} decode, {threads} threads {where}, over one", one.step / many.step, 0.8)
        targets.at_least(f"{name} prefill, {threads} threads {where}, over one", one.prefill / many.prefill, 0.8)


def one_core(targets: Targets) -> None:
    with pinned(1):
        against_one_thread(targets, "on one core", 4)


def busy_neighbours(targets: Targets) -> None:
    with pinned(2), ExitStack() as stack:
        for _ in range(2):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", BUSY])).kill)
        against_one_thread(targets, "beside two busy processes", 2)


if __name__ == "__main__":
    main(one_core, busy_neighbours)
