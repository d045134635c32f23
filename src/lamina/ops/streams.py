"""Hyper-connections: a layer reads a mix of several residual streams, writes to each, and blends them."""

import torch
from torch import Tensor

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.tape import Tape


@Op
def stream_weights(
    raw: Tensor, bias: Tensor, gains: Tensor, streams: int, rounds: int, eps: float
) -> tuple[Tensor, ...]:
    """Weights for `mix_streams` that read, write and blend; or, with one gain, only those that read."""
    sizes = [streams, streams, streams * streams][: len(gains)]
    parts = zip(raw.float().split(sizes, dim=1), gains, bias.split(sizes), strict=True)
    read, *rest = (part * gain + offset for part, gain, offset in parts)
    read = read.sigmoid()[:, None] + eps
    if not rest:
        return (read,)
    blend = rest[1].view(-1, streams, streams).softmax(2) + eps  # [tokens, from, to]
    for dim in [1] + [2, 1] * (rounds - 1):  # Sinkhorn's iteration
        blend = blend / (blend.sum(dim, keepdim=True) + eps)
    return read, 2 * rest[0].sigmoid()[:, :, None], blend.mT


@stream_weights.kernel
def _(
    tape: Tape, raw: Tensor, bias: Tensor, gains: Tensor, streams: int, rounds: int, eps: float
) -> tuple[Tensor, ...]:
    native.check(len(gains) in (1, 3), "one gain or three")
    shapes = [(1, streams), (streams, 1), (streams, streams)][: len(gains)]
    results, width = [tape.empty(len(raw), *shape) for shape in shapes], sum(a * b for a, b in shapes)
    entry = native.lib.StreamWeights(
        **{name: result.data_ptr() for name, result in zip(("read", "write", "blend"), results, strict=False)},
        raw=tape.address(raw, len(raw), width),
        tokens=len(raw),
        streams=streams,
        rounds=rounds,
        bias=tape.address(bias, width),
        gains=tape.address(gains, len(gains)),
        eps=eps,
    )
    tape.add(entry)
    return tuple(results)


@Op
def mix_streams(weights: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """[tokens, outputs, inputs] @ [tokens, inputs, width]"""
    y = torch.bmm(weights.to(x.dtype), x)
    return y if residual is None else y + residual


@mix_streams.kernel
def _(tape: Tape, weights: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
    (tokens, inputs, width), outputs = x.shape, weights.shape[1]
    out = tape.empty(tokens, outputs, width)
    entry = native.lib.MixStreams(
        weights=tape.address(weights, tokens, outputs, inputs),
        x=tape.address(x, tokens, inputs, width),
        tokens=tokens,
        outputs=outputs,
        inputs=inputs,
        width=width,
        residual=tape.address(residual, *out.shape),
        out=out.data_ptr(),
    )
    tape.add(entry)
    return out
