"""Random weights, for benchmarks that need only a config."""

import math
import zlib
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.quantized.config import QuantizationConfig
from lamina.checkpoint.random_codes import can_draw, draw_codes
from lamina.checkpoint.source import Indices, MatrixView, Normal, SourceWrapper, StoredTensor, TensorSource
from lamina.quant import QuantizedTensor, Scheme, Unquantized
from lamina.utils.records import changed


class RandomTensors(TensorSource):
    """Any tensor, seeded by its name. A matrix is in the format that the config gives it.

    Its rows are overlapping windows on one run of normal numbers. They are as uncorrelated as fresh ones, and
    a part of any size costs only its copy.
    """

    def __init__(self, dtype: torch.dtype, quantization: QuantizationConfig | None = None) -> None:
        self._dtype = dtype
        self._quantization = quantization or QuantizationConfig()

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

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        module = name.removesuffix(".weight")
        if view.stack:  # Configs name each expert's own module.
            module = module.replace(".experts.", f".experts.{view.stack[0]}.").replace("gate_up_proj", "up_proj")
        scheme = self._quantization.scheme_of(module)
        codes = _random_codes(name, view, scheme) if scheme else None
        return changed(codes or super().open_matrix(name, view), draw=partial(_random_codes, name, view))

    def has_alike_experts(self) -> bool:
        return not self._quantization.tells_experts_apart

    def rename(self, rename: Callable[[str], str]) -> None:
        self._quantization = self._quantization.renamed(rename)


class RandomLike(SourceWrapper):
    """Random tensors with the names and formats of another source's, none of which is read."""

    def open(self, name: str, shape: tuple[int, ...], content: Normal | Indices) -> StoredTensor:
        return RandomTensors(self.dtype).open(name, shape, content)

    def open_matrix(self, name: str, view: MatrixView) -> LazyTensor:
        real = self.source.open_matrix(name, view)
        dtype = real.stored.dtype if isinstance(real.stored, Unquantized) else self.dtype
        return _random_codes(name, view, real.stored) or RandomTensors(dtype).open_matrix(name, view).to(real.target)

    def unused_names(self) -> list[str]:
        return []


def _random_codes(name: str, view: MatrixView, scheme: Scheme) -> LazyTensor | None:
    if not can_draw(scheme):
        return None

    @cache
    def drawn() -> QuantizedTensor:
        return draw_codes(scheme, view.rows, view.columns, view.columns**-0.5, _generator(f"{name} {view.stack}"))

    def read(start: int, stop: int) -> QuantizedTensor:
        return drawn().slice_rows(start, stop)

    return LazyTensor(view.rows, view.columns, scheme, read, names=(name.removesuffix(".weight"),))


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def _random_indices(name: str, shape: tuple[int, ...], limit: int) -> Tensor:
    """Each row walks from a random start, in steps too short to come round to it again."""
    generator = _generator(name)
    starts = torch.randint(limit, (*shape[:-1], 1), generator=generator)
    steps = 1 + torch.randint(max(1, limit // shape[-1]), shape, generator=generator)
    return (starts + steps.cumsum(-1)) % limit
