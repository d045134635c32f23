"""Random weights, for benchmarks that need only a config."""

import math
import zlib
from functools import cache

import torch
from torch import Tensor

from lamina.checkpoint.source import Indices, Normal, StoredTensor, TensorSource


class RandomTensors(TensorSource):
    """Any tensor, seeded by its name.

    Its rows are overlapping windows on one run of normal numbers. They are as uncorrelated as fresh ones, and
    a part of any size costs only its copy.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    def open(self, name: str, shape: tuple[int, ...], content: Normal | Indices) -> StoredTensor:
        if isinstance(content, Indices):
            return StoredTensor(shape, torch.int64, lambda index: _random_indices(name, shape, content.limit)[index])

        @cache
        def windows() -> Tensor:
            count = math.prod(shape[:-1]) + shape[-1] - 1
            numbers = torch.randn(count, generator=_generator(name), dtype=torch.float32)
            strides = [math.prod(shape[dim + 1 : -1]) for dim in range(len(shape))]
            return (numbers * content.std + content.mean).to(self._dtype).as_strided(shape, strides)

        return StoredTensor(shape, self._dtype, lambda index: windows()[index])


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def _random_indices(name: str, shape: tuple[int, ...], limit: int) -> Tensor:
    """Each row walks from a random start, in steps too short to come round to it again."""
    generator = _generator(name)
    starts = torch.randint(limit, (*shape[:-1], 1), generator=generator)
    steps = 1 + torch.randint(max(1, limit // shape[-1]), shape, generator=generator)
    return (starts + steps.cumsum(-1)) % limit
