"""Ops that only move data."""

import torch
from torch import Tensor

from lamina.ops.op import Op
from lamina.ops.weight import PackedWeight


@Op
def embedding(ids: Tensor, table: PackedWeight, scale: float = 1.0, residual: Tensor | None = None) -> Tensor:
    y = table.dequantize(ids) * scale
    return y if residual is None else y + residual


@Op
def select(x: Tensor, indices: Tensor) -> Tensor:
    return x[indices]


@Op
def concat(*parts: Tensor) -> Tensor:
    """Along the last dimension."""
    return torch.cat(parts, dim=-1)
