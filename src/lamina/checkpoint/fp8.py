"""Checkpoints whose weights are fp8 already, with a scale per tensor, per row or per block."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor
from lamina.errors import CheckpointError
from lamina.ops.matrix import CHUNK, round_up

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Despite its name, the first multiplies too.
DEFAULT_BLOCK = (128, 128)


def block_size(name: str, quantization: Any) -> tuple[int, int]:
    """From a config's `quantization_config`. Refuses every method but fp8."""
    if not quantization:
        return DEFAULT_BLOCK
    fields = quantization if isinstance(quantization, dict) else {}
    method, block = str(fields.get("quant_method", "an unnamed method")).lower(), fields.get("weight_block_size")
    is_fp8 = method in ("fp8", "fbgemm_fp8") or (method, fields.get("quant_algo")) == ("modelopt", "FP8")
    if method == "compressed-tensors":
        groups = [group.get("weights") or {} for group in (fields.get("config_groups") or {}).values()]
        is_fp8 = all((group.get("type"), group.get("num_bits")) == ("float", 8) for group in groups)
        block, method = (
            next(filter(None, (g.get("block_structure") for g in groups)), None),
            f"{method} {fields.get('format')}",
        )
    if fields.get("fmt", "e4m3") != "e4m3" or fields.get("expert_dtype", "fp8") != "fp8":
        is_fp8, method = False, f"{method} ({fields.get('expert_dtype') or fields['fmt']})"
    if not is_fp8:
        raise CheckpointError(
            f"{name} is quantised with {method}, which Lamina cannot read; use the original with quant"
        )
    if block is not None and not (
        isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    ):
        raise CheckpointError(f"{name} has the block size {block!r:.40}; it must be two positive numbers")
    return (block[0], block[1]) if block else DEFAULT_BLOCK


@dataclass(frozen=True)
class Scales:
    """Of a matrix, or a stack of them."""

    grid: Tensor  # [matrices, rows / block[0], columns / block[1]]
    block: tuple[int, int]
    shape: tuple[int, int]

    @classmethod
    def of(cls, stored: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> "Scales | None":
        """None if the stored scales fit the weights in no known way."""
        count, (rows, columns) = torch.Size(shape[:-2]).numel(), shape[-2:]
        for size in (block, (rows, columns), (1, columns), (rows, 1)):
            grid = round_up(rows, size[0]) // size[0], round_up(columns, size[1]) // size[1]
            fits = stored.shape[-2:] == grid if stored.dim() == len(shape) else grid[1] == 1 and size != block
            if fits and stored.numel() == count * grid[0] * grid[1]:
                return cls(stored.float().reshape(count, *grid), size, (rows, columns))
        return None

    def at(self, index: Any, every: int = 1) -> Tensor:
        """The scale of each weight that an index picks, or of each `every`-th column's."""
        parts = list(index) if isinstance(index, tuple) else [index]
        grid = self.grid[parts.pop(0) if isinstance(parts[0], int) else 0]
        rows, columns = (
            torch.arange(size)[part] for size, part in zip(self.shape, [*parts, slice(None)], strict=False)
        )
        return grid[rows // self.block[0]][:, columns[::every] // self.block[1]]

    def by_chunk(self, matrix: int) -> LazyTensor | None:
        """As a QuantisedMatrix keeps them, if each chunk has only one."""
        if self.grid.shape[2] > 1 and self.block[1] % CHUNK:
            return None
        chunks = round_up(self.shape[1], CHUNK) // CHUNK
        return LazyTensor(self.shape[0], chunks, lambda start, stop: self.at((matrix, slice(start, stop)), CHUNK))
