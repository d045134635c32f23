"""Shared memory for the CPU's all-reduce kernel: a small sum takes microseconds here, and a millisecond on gloo."""

import mmap
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lamina.errors import RankError, notice

BYTES_PER_RANK = 2**21 + 64  # the size of ShmBuffer in csrc/ops/all_reduce.h


class ShmAllReduce:
    """A file that every rank has mapped. Each locks one byte of it, so that the others can tell when it dies."""

    def __init__(self, path: str, rank: int, timeout: float) -> None:
        import fcntl  # Windows lacks it.

        self.timeout = timeout
        self.lock_file = os.open(path, os.O_RDWR)
        fcntl.lockf(self.lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self.buffers = torch.frombuffer(mmap.mmap(self.lock_file, 0), dtype=torch.uint8)
        self.lost_rank = torch.full((), -1, dtype=torch.int32)  # Set by the kernel, which cannot raise.

    @classmethod
    def create(
        cls, rank: int, world_size: int, timeout: float, all_gather: Callable[[Any], list[Any]]
    ) -> "ShmAllReduce | None":
        """Every rank calls it. None, on all of them, if any cannot map the file."""
        own_path = None
        shm = None
        if rank == 0:
            with suppress(OSError):
                file, own_path = tempfile.mkstemp(prefix="lamina-", dir="/dev/shm")
                os.posix_fallocate(file, 0, world_size * BYTES_PER_RANK)
                os.close(file)
        try:
            path = all_gather(own_path)[0]
            if path:
                with suppress(OSError, ValueError):
                    shm = cls(path, rank, timeout)
            if all(all_gather(shm is not None)):
                return shm
        finally:
            if own_path:
                Path(own_path).unlink()
        notice("the ranks cannot share memory in /dev/shm, so they add up through gloo, more slowly")
        return None

    def raise_if_rank_lost(self) -> None:
        lost = int(self.lost_rank)
        if lost >= 0:
            raise RankError(f"rank {lost} has died, or has not answered in {self.timeout:g} s; see its output")
