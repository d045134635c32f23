"""Process-wide helpers that do not import PyTorch."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector. Imports create many long-lived objects, and scanning them wastes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def has_other_ranks() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


def is_first_rank() -> bool:
    """Of the processes that torchrun starts, only this one prints and writes."""
    return os.environ.get("RANK", "0") == "0" or not has_other_ranks()
