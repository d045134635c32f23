"""Counts the tensors that some work allocates. Unlike the process's size, that does not depend on what ran before."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Allocations(TorchFunctionMode):
    """Within its `with` block, follows every new tensor's memory until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if all(storage is not given.untyped_storage() for given in _tensors([args, [*(kwargs or {}).values()]])):
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes()).atexit = False
        return result

    def _change(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and not value.is_meta:
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


class CardAllocations:
    """The same on a GPU, as PyTorch's allocator counts it."""

    def __enter__(self) -> "CardAllocations":
        torch.cuda.reset_peak_memory_stats()
        self._before = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *_: object) -> None:
        self.held = torch.cuda.memory_allocated() - self._before
        self.peak = torch.cuda.max_memory_allocated() - self._before
