"""Hyper-connections: a layer reads a mix of several residual streams, writes to each, and mixes them anew."""

import torch
from torch import Tensor

from lamina.ops.op import Op


@Op
def hyper_connection_weights(
    logits: Tensor, bias: Tensor, scales: Tensor, streams: int, sinkhorn_iterations: int, eps: float
) -> tuple[Tensor, ...]:
    """Three sets of weights for `mix_streams`; or, with only one scale, the first alone.

    `pre` [tokens, 1, streams] makes the layer's input, `post` [tokens, streams, 1] spreads its output, and
    `comb` [tokens, streams, streams] mixes the residual streams with each other.
    """
    sizes = [streams, streams, streams * streams][: len(scales)]
    parts = zip(logits.float().split(sizes, dim=1), scales, bias.split(sizes), strict=True)
    pre, *others = (part * scale + offset for part, scale, offset in parts)
    pre = pre.sigmoid()[:, None] + eps
    if not others:
        return (pre,)
    post, comb = others
    post = 2 * post.sigmoid()[:, :, None]
    # Sinkhorn's iteration makes [tokens, from, to] doubly stochastic. The softmax is its first half-step.
    comb = comb.view(-1, streams, streams).softmax(2) + eps
    comb = comb / (comb.sum(1, keepdim=True) + eps)
    for _ in range(sinkhorn_iterations - 1):
        comb = comb / (comb.sum(2, keepdim=True) + eps)
        comb = comb / (comb.sum(1, keepdim=True) + eps)
    return pre, post, comb.mT


@Op
def mix_streams(weights: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """[tokens, outputs, inputs] @ [tokens, inputs, width]"""
    y = torch.bmm(weights.to(x.dtype), x)
    return y if residual is None else y + residual
