"""The processes that share one model, and their collectives."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lamina.distributed.shm import ShmAllReduce
from lamina.errors import RankError, UsageError, first_line

Value = TypeVar("Value")
DEFAULT_TIMEOUT = 600.0  # seconds. Ranks wait for each other's loading too. One that dies is noticed at once.


class ProcessGroup:
    """This base class is a single process. In a real group, every rank must make the same calls."""

    rank = 0
    world_size = 1
    local_world_size = 1  # ranks on this host
    shm: ShmAllReduce | None = None  # where all the ranks are on one host, and all have the kernel for it

    def all_gather(self, value: Value) -> list[Value]:
        return [value]

    def broadcast(self, value: Value) -> Value:
        """Rank 0's value."""
        return self.all_gather(value)[0]

    def all_reduce(self, part: Tensor) -> Tensor:
        return part

    def sync_logits(self, logits: Tensor) -> Tensor:
        """The same bits on every rank, so that all of them choose the same tokens."""
        return logits


class _DistributedGroup(ProcessGroup):
    def __init__(self, can_use_shm: bool) -> None:
        self._timeout = timedelta(seconds=_timeout_seconds())
        initializes = not dist.is_initialized()
        with _rank_errors():
            if initializes:
                dist.init_process_group("gloo", timeout=self._timeout)
            self._gloo: Any = dist.new_group(backend="gloo", timeout=self._timeout)
        self._nccl: Any = None
        atexit.register(self._destroy, initializes)
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size))
        if all(self.all_gather(can_use_shm and self.local_world_size == self.world_size)):
            self.shm = ShmAllReduce.create(self.rank, self.world_size, self._timeout.total_seconds(), self.all_gather)

    def all_gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.world_size
        with _rank_errors():
            dist.all_gather_object(values, value, self._gloo)
        return values

    def all_reduce(self, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        with _rank_errors():
            dist.all_reduce(total, group=self._group_for(total))
        return total

    def sync_logits(self, logits: Tensor) -> Tensor:
        # One host's CPUs compute the same bits. Other hosts and GPUs may round differently.
        may_differ = self.shm is None or logits.is_cuda
        if may_differ and logits.numel():
            logits = logits.contiguous()
            with _rank_errors():
                dist.broadcast(logits, 0, self._group_for(logits))
        return logits

    def _group_for(self, tensor: Tensor) -> Any:
        if not tensor.is_cuda:
            return self._gloo
        if self._nccl is None:
            self._nccl = dist.new_group(backend="nccl", timeout=self._timeout)
        return self._nccl

    def _destroy(self, owns_default_group: bool) -> None:
        """Ends gloo's threads before Python shuts down: one that frees a tensor during shutdown aborts the process."""
        gloo = self._gloo
        self._gloo = None
        # Destroying NCCL's group would wait for every CUDA graph that has captured one of its calls.
        destroys_all = owns_default_group and self._nccl is None
        with suppress(RuntimeError, ValueError, AssertionError):  # The program may have destroyed it already.
            dist.destroy_process_group(None if destroys_all else gloo)


SINGLE_PROCESS = ProcessGroup()


def get_group(parallel: str, can_use_shm: bool) -> ProcessGroup:
    """Initializes the process group, if this process is one of several and has none yet."""
    if dist.is_available() and dist.is_initialized():
        world_size = dist.get_world_size()
    else:
        world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1 and parallel != "none":
        return _world(can_use_shm)
    return SINGLE_PROCESS


@cache
def _world(can_use_shm: bool) -> ProcessGroup:
    return _DistributedGroup(can_use_shm)


@contextmanager
def _rank_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise RankError(f"another rank has died or does not answer; see its output ({first_line(error)})") from None


def _timeout_seconds() -> float:
    text = os.environ.get("LAMINA_TIMEOUT", str(DEFAULT_TIMEOUT))
    with suppress(ValueError):
        if 0 < float(text) < 1e8:
            return float(text)
    raise UsageError(f"LAMINA_TIMEOUT cannot be {text!r}; give a positive number of seconds")
