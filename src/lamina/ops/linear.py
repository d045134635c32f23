"""Matmuls with a weight, and their fusions with a bias, an activation and a residual."""

import torch
from torch import Tensor

from lamina.ops.op import Op, composite_op
from lamina.ops.pointwise import Gating, activate, add, gated_activation
from lamina.ops.weight import PackedWeight


@Op
def matmul(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:  # x: [tokens, in_features]
    y = weight.matmul(x)
    return y if bias is None else y + bias


@composite_op
def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    activation: str = "identity",
    residual: Tensor | None = None,
) -> Tensor:
    y = matmul(x, weight, bias)
    if activation != "identity":
        y = activate(y, activation)
    return y if residual is None else add(y, residual)


@composite_op
def gated_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None, gating: Gating) -> Tensor:
    """activation(gate(x)) * up(x), from one weight that holds both projections."""
    return gated_activation(matmul(x, weight, bias), gating)


@Op
def grouped_linear(x: Tensor, weight: PackedWeight) -> Tensor:
    """A batched matmul, from [tokens, matrices, in_features] to [tokens, matrices, out_features]."""
    return torch.stack([weight.matmul(x[:, index], index) for index in range(x.shape[1])], dim=1)
