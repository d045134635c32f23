"""The reader of checkpoints whose weights are fp8 already, with a scale per tensor, per row or per block."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor, not_finite
from lamina.checkpoint.source import MatrixView, StoredTensor
from lamina.errors import CheckpointError
from lamina.quant import QuantizedTensor, fp8
from lamina.utils.numbers import ceil_div

DEFAULT_BLOCK = (128, 128)
NAN_CODE = 0x7F  # without its sign bit


def block_size(name: str, quantization_config: Any) -> tuple[int, int]:
    """The rows and columns that share a scale, by a config. Refuses every method but fp8."""
    if not quantization_config:
        return DEFAULT_BLOCK
    fields = quantization_config if isinstance(quantization_config, dict) else {}
    method = str(fields.get("quant_method", "an unnamed method")).lower()
    block = fields.get("weight_block_size")
    is_fp8 = method in ("fp8", "fbgemm_fp8") or (method == "modelopt" and fields.get("quant_algo") == "FP8")
    if method == "compressed-tensors":
        groups = [group.get("weights") or {} for group in (fields.get("config_groups") or {}).values()]
        is_fp8 = all(group.get("type") == "float" and group.get("num_bits") == 8 for group in groups)
        block = next(filter(None, (group.get("block_structure") for group in groups)), None)
        method = f"{method} {fields.get('format')}"
    if fields.get("fmt", "e4m3") != "e4m3" or fields.get("expert_dtype", "fp8") != "fp8":
        is_fp8 = False
        method = f"{method} ({fields.get('expert_dtype') or fields['fmt']})"
    if not is_fp8:
        raise CheckpointError(
            f"{name} is quantized with {method}, which Lamina cannot read; use the original with quant"
        )
    if block is None:
        return DEFAULT_BLOCK
    if not (isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)):
        raise CheckpointError(f"{name} has the block size {block!r:.40}; it must be two positive numbers")
    return block[0], block[1]


@dataclass(frozen=True)
class Fp8Tensor:
    """A matrix, or a stack of them, with its scales."""

    codes: StoredTensor
    scales: Tensor  # [matrices, rows / block[0], columns / block[1]]
    block: tuple[int, int]

    def dequantize(self, index: Any) -> Tensor:
        return self.codes.read(index).float() * self._scales_at(index)

    def as_codes(self, floats: LazyTensor, view: MatrixView) -> LazyTensor:
        """The matrix with its codes as they are. If its blocks fit no fp8 scheme, `floats` is quantized anew."""
        group_size = fp8.SCHEME.group_size
        assert group_size
        is_per_row = self.scales.shape[2] == 1
        if view.transposed or not (is_per_row or self.block[1] % group_size == 0):
            return floats.to(fp8.SCHEME)
        scheme = fp8.PER_ROW if is_per_row else fp8.SCHEME

        def read(start: int, stop: int) -> QuantizedTensor:
            index = view.index(start, stop)
            codes = self.codes.read(index).view(torch.uint8)
            scales = self._scales_at(index, column_step=scheme.group_size or view.columns)
            if (codes & NAN_CODE).max() == NAN_CODE or not scales.sum().isfinite():
                raise not_finite(floats.names, scheme)
            return QuantizedTensor(scheme, view.columns, codes, scales)

        return replace(floats, stored=scheme, read_stored=read, target=fp8.SCHEME)

    def _scales_at(self, index: Any, column_step: int = 1) -> Tensor:
        """The scale of each weight that an index picks, or of one in each `column_step` along a row."""
        parts = list(index) if isinstance(index, tuple) else [index]
        matrix = parts.pop(0) if isinstance(parts[0], int) else 0
        rows = torch.arange(self.codes.shape[-2])[parts[0]]
        columns = torch.arange(self.codes.shape[-1])[parts[1] if len(parts) > 1 else slice(None)]
        return self.scales[matrix][rows // self.block[0]][:, columns[::column_step] // self.block[1]]


def find_scales(name: str, tensors: Mapping[str, StoredTensor], block: tuple[int, int]) -> Fp8Tensor | None:
    """None if the checkpoint has no scales that fit the tensor in any known way."""
    # Despite its name, weight_scale_inv multiplies too.
    for scale_name in (f"{name}_scale_inv", f"{name}_scale", name.removesuffix("weight") + "scale"):
        if scale_name in tensors and (found := _fit_scales(tensors[name], tensors[scale_name].read(...), block)):
            return found
    return None


def _fit_scales(codes: StoredTensor, scales: Tensor, config_block: tuple[int, int]) -> Fp8Tensor | None:
    *stack, rows, columns = codes.shape
    matrices = torch.Size(stack).numel()
    per_tensor = (rows, columns)
    per_row = (1, columns)
    per_column = (rows, 1)
    for block in (config_block, per_tensor, per_row, per_column):
        grid = (ceil_div(rows, block[0]), ceil_div(columns, block[1]))
        is_one_per_row_at_most = grid[1] == 1 and block != config_block  # All that a scalar or a vector can be.
        fits = scales.shape[-2:] == grid if scales.dim() == len(codes.shape) else is_one_per_row_at_most
        if fits and scales.numel() == matrices * grid[0] * grid[1]:
            return Fp8Tensor(codes, scales.float().reshape(matrices, *grid), block)
    return None
