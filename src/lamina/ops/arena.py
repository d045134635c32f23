"""Buffers for the results of native ops."""

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

STAND_INS = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.float64}  # NumPy lacks some of PyTorch's dtypes.


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def block_size(nbytes: int) -> int:
    """Few sizes, so that steps of any length find blocks to reuse."""
    return power_of_two(nbytes) if nbytes > 64 else 64


class Arena:
    """Lends blocks of memory as tensors, and takes one back when the last view of it is gone.

    Blocks live as long as the arena, so recorded addresses stay good, and a tape reuses memory exactly where
    the Python code that it recorded had dropped a tensor.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._blocks: dict[int, np.ndarray] = {}  # by address
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # by size
        self._loans: dict[int, weakref.ref[np.ndarray]] = {}  # A callback runs only while its reference lives.

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = block_size(math.prod(shape) * dtype.itemsize)
        free = self._free[size]
        block = free.pop() if free else self._allocate(size)
        loan = np.ndarray(shape, STAND_INS[dtype.itemsize], block)  # The tensor's storage alone keeps this alive.
        self._loans[id(block)] = weakref.ref(loan, lambda _: free.append(block))
        tensor = torch.from_numpy(loan)
        return tensor if dtype == torch.float32 else tensor.view(dtype)

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._blocks

    def _allocate(self, size: int) -> np.ndarray:
        block = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()  # PyTorch aligns to cache lines.
        self._blocks[block.ctypes.data] = block
        self.nbytes += size
        return block
