"""Large buffers, straight from the operating system."""

import contextlib
import mmap
import threading

import numpy as np
import torch
from torch import Tensor


def large_buffer(nbytes: int) -> Tensor:
    """Zeroed bytes in huge pages where the system has them: they fault in faster and miss the TLB less."""
    return torch.frombuffer(_map(nbytes), dtype=torch.uint8)[:nbytes]


class Prefaulter:
    """Faults memory in on another thread, before its exact size is known.

    On a virtual machine that takes longer than reading the weights, and meanwhile transformers' imports use one core.
    """

    MOST = 2**30

    def __init__(self, estimate: int) -> None:
        self._memory, self._taken = _map(min(estimate, self.MOST)), threading.Event()
        self._thread = threading.Thread(target=self._touch, daemon=True)
        self._thread.start()

    def buffer(self, nbytes: int) -> Tensor:
        """Like `large_buffer`, once."""
        self._taken.set()
        self._thread.join()
        try:
            self._memory.resize(nbytes)
        except (OSError, SystemError):  # Only Linux can.
            self._memory.close()
            return large_buffer(nbytes)
        return torch.frombuffer(self._memory, dtype=torch.uint8)

    def _touch(self) -> None:
        pages = np.frombuffer(self._memory, dtype=np.uint8)[:: mmap.PAGESIZE]
        for start in range(0, len(pages), 4096):  # Enough for NumPy to let go of the GIL.
            if not self._taken.is_set():
                np.multiply(0, 0, out=pages[start : start + 4096], casting="unsafe")


def _map(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
