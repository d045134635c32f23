"""RMSNorm and LayerNorm, over the last dimension."""

import torch
from torch import Tensor

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.tape import Tape


@Op
def norm(
    x: Tensor,  # [tokens, ..., width]
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    residual: Tensor | None = None,
) -> Tensor:
    if centred:
        x = x - x.mean(-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    return y if residual is None else y + residual


@norm.kernel
def _(
    tape: Tape,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    residual: Tensor | None = None,
) -> Tensor:
    native.check(x.dim() >= 2, "a token dimension")
    width = x.shape[-1]
    out = tape.empty(*x.shape)
    entry = native.lib.Norm(
        x=tape.address(x, *x.shape, strided=1),
        tokens=len(x),
        x_stride=x.stride(0),
        groups=x.shape[1:-1].numel(),
        width=width,
        centred=centred,
        eps=eps,
        weight=tape.address(weight, width),
        bias=tape.address(bias, width),
        residual=tape.address(residual, *x.shape),
        out=out.data_ptr(),
    )
    tape.add(entry)
    return out
