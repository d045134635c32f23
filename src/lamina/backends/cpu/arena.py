"""Scratch memory for the results of native ops."""

import math
import weakref
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lamina.utils.numbers import next_power_of_two

NUMPY_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.float64}  # by size: NumPy lacks some of PyTorch's


def block_size(nbytes: int) -> int:
    """There are few sizes, so that steps of any length find blocks to reuse."""
    return next_power_of_two(nbytes) if nbytes > 64 else 64


class Arena:
    """Hands out blocks of memory as tensors, and reuses one when the last view of it is gone.

    Blocks live as long as the arena, so recorded addresses stay valid, and a tape reuses memory exactly where
    the Python code that it recorded had dropped a tensor.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._blocks: dict[int, np.ndarray] = {}  # by address
        self._free: defaultdict[int, dict[int, object]] = defaultdict(dict)  # for each size, addresses as keys
        self._in_use: dict[int, weakref.ref[np.ndarray]] = {}  # A callback runs only while its weak reference lives.

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = block_size(math.prod(shape) * dtype.itemsize)
        free = self._free[size]
        address = free.popitem()[0] if free else self._allocate(size)
        # Only the tensor's storage keeps this alive.
        array = np.ndarray(shape, NUMPY_DTYPES[dtype.itemsize], self._blocks[address])
        # The callback runs no Python code, in which an interrupt would be swallowed.
        self._in_use[address] = weakref.ref(array, partial(free.__setitem__, address))
        tensor = torch.from_numpy(array)
        return tensor if dtype == torch.float32 else tensor.view(dtype)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._blocks

    def _allocate(self, size: int) -> int:
        block = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()  # PyTorch aligns to cache lines.
        self._blocks[block.ctypes.data] = block
        self.nbytes += size
        return block.ctypes.data
