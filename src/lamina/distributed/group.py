"""The processes that share one model, and the ways in which they talk."""

import atexit
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lamina.errors import RankError, UsageError, first_line, notice
from lamina.ops import native
from lamina.ops.tape import Tape
from lamina.utils import devices

Value = TypeVar("Value")
DEFAULT_TIMEOUT = 600.0  # Ranks wait for each other's loading too. One that dies is noticed at once.


class Group:
    """This base class is a process by itself. In a real group, every rank must make the same calls."""

    index, size, on_this_host = 0, 1, 1
    mailboxes: "ShmAllReduce | None" = None

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def first(self, value: Value) -> Value:
        """Rank 0's."""
        return self.gather(value)[0]

    def total(self, part: Tensor) -> Tensor:
        return part

    def agreed(self, logits: Tensor) -> Tensor:
        return logits

    def free_memory(self, device: torch.device) -> int:
        """One figure for all, because ranks that decided differently would wait for each other for ever."""
        return min(self.gather(devices.free_memory(device) // (self.on_this_host if device.type == "cpu" else 1)))


class _Distributed(Group):
    def __init__(self) -> None:
        self.timeout = _timeout()
        with self._talking():
            if started := not dist.is_initialized():
                dist.init_process_group("gloo", timeout=timedelta(seconds=self.timeout))
            self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=self.timeout))
        self._on_cards: Any = None
        atexit.register(self._leave, started)
        self.index, self.size = dist.get_rank(), dist.get_world_size()
        self.on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        if all(self.gather(self.on_this_host == self.size and native.lib is not None)):
            self.mailboxes = ShmAllReduce.shared_by(self)

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        with self._talking():
            dist.all_gather_object(values, value, self._group)
        return values

    def total(self, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        with self._talking():
            dist.all_reduce(total, group=self._group_for(total))
        return total

    def agreed(self, logits: Tensor) -> Tensor:
        """One host's CPUs compute the same bits. Other machines and cards may round differently, and so disagree."""
        if (self.mailboxes is None or logits.is_cuda) and logits.numel():
            logits = logits.contiguous()
            with self._talking():
                dist.broadcast(logits, 0, self._group_for(logits))
        return logits

    def _group_for(self, tensor: Tensor) -> Any:
        if tensor.is_cuda and self._on_cards is None:
            self._on_cards = dist.new_group(backend="nccl", timeout=timedelta(seconds=self.timeout))
        return self._on_cards if tensor.is_cuda else self._group

    def _leave(self, started: bool) -> None:
        """Ends gloo's threads while Python is whole: one that frees a tensor during its shutdown aborts the process."""
        group, self._group = self._group, None
        with suppress(RuntimeError, ValueError, AssertionError):  # The program may have ended it already.
            # Ending NCCL's group would wait for every graph that has captured one of its calls.
            dist.destroy_process_group(None if started and self._on_cards is None else group)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise RankError(f"another rank has died or does not answer; see its output ({first_line(error)})") from None


class ShmAllReduce:
    """Memory that all the ranks have mapped: a small sum takes microseconds here, and a millisecond through gloo."""

    def __init__(self, path: str, group: _Distributed) -> None:
        import fcntl

        self._group, self._file = group, os.open(path, os.O_RDWR)
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, group.index)
        self._memory = torch.frombuffer(mmap.mmap(self._file, 0), dtype=torch.uint8)
        self._lost = torch.full((), -1, dtype=torch.int32)

    @classmethod
    def shared_by(cls, group: _Distributed) -> "ShmAllReduce | None":
        path = mailboxes = None
        with suppress(OSError):
            if group.index == 0:
                file, path = tempfile.mkstemp(prefix="lamina-", dir="/dev/shm")
                os.posix_fallocate(file, 0, group.size * native.lib.MAILBOX_BYTES)
                os.close(file)
        try:
            with suppress(OSError, TypeError, ValueError):
                mailboxes = cls(group.first(path), group)  # type: ignore[arg-type]
            if all(group.gather(mailboxes is not None)):
                return mailboxes
        finally:
            if path:
                Path(path).unlink()
        notice("the ranks cannot share memory in /dev/shm, so they add up through gloo, more slowly")
        return None

    def add_to(self, tape: Tape, x: Tensor) -> Tensor:
        out, group = tape.empty(*x.shape), self._group
        entry = native.lib.AllReduce(
            x=tape.address(x, *x.shape),
            tokens=len(x),
            width=x.shape[1:].numel(),
            mailboxes=self._memory.data_ptr(),
            rank=group.index,
            ranks=group.size,
            file=self._file,
            timeout=group.timeout,
            lost=self._lost.data_ptr(),
            out=out.data_ptr(),
        )
        tape.checks.add(self._check)
        tape.add(entry)
        return out

    def _check(self) -> None:
        if (lost := int(self._lost)) >= 0:
            raise RankError(f"rank {lost} has died, or has not answered in {self._group.timeout:g} s; see its output")


ALONE = Group()


def join(parallel: str) -> Group:
    """Starts the process group, if the process is one of several and has none yet."""
    size = (
        dist.get_world_size() if dist.is_available() and dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    )
    return _everyone() if size > 1 and parallel != "none" else ALONE


@cache
def _everyone() -> Group:
    return _Distributed()


def _timeout() -> float:
    text = os.environ.get("LAMINA_TIMEOUT", str(DEFAULT_TIMEOUT))
    with suppress(ValueError):
        if 0 < float(text) < 1e8:
            return float(text)
    raise UsageError(f"LAMINA_TIMEOUT cannot be {text!r}; give a positive number of seconds")
