"""RMSNorm and LayerNorm, over the last dimension."""

import torch
from torch import Tensor

from lamina.ops.op import Op


@Op
def norm(
    x: Tensor,  # [tokens, ..., width]
    weight: Tensor | None,  # [width], or [heads, width]
    bias: Tensor | None,
    eps: float,
    subtract_mean: bool,  # LayerNorm does, and RMSNorm does not.
    residual: Tensor | None = None,  # added to the result
) -> Tensor:
    if subtract_mean:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y if residual is None else y + residual
