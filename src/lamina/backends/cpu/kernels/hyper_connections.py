"""DeepSeek-V4's hyper-connections, which mix several residual streams."""

from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.tape import KERNELS, Tape


@KERNELS.register(ops.hyper_connection_weights)
def hyper_connection_weights(
    tape: Tape, logits: Tensor, bias: Tensor, scales: Tensor, streams: int, sinkhorn_iterations: int, eps: float
) -> tuple[Tensor, ...]:
    native.check(len(scales) in (1, 3), "one scale or three")
    tokens = len(logits)
    results = {"pre": tape.empty(tokens, 1, streams)}
    if len(scales) == 3:
        results["post"] = tape.empty(tokens, streams, 1)
        results["comb"] = tape.empty(tokens, streams, streams)
    width = sum(result.shape[1:].numel() for result in results.values())
    call = native.lib.HyperConnectionWeights(
        logits=tape.address(logits, tokens, width),
        tokens=tokens,
        streams=streams,
        sinkhorn_iterations=sinkhorn_iterations,
        bias=tape.address(bias, width),
        scales=tape.address(scales, len(scales)),
        eps=eps,
        **{name: result.data_ptr() for name, result in results.items()},
    )
    tape.add(call)
    return tuple(results.values())


@KERNELS.register(ops.mix_streams)
def mix_streams(tape: Tape, weights: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
    tokens, inputs, width = x.shape
    outputs = weights.shape[1]
    out = tape.empty(tokens, outputs, width)
    call = native.lib.MixStreams(
        weights=tape.address(weights, tokens, outputs, inputs),
        x=tape.address(x, tokens, inputs, width),
        tokens=tokens,
        outputs=outputs,
        inputs=inputs,
        width=width,
        residual=tape.address(residual, *out.shape),
        out=out.data_ptr(),
    )
    tape.add(call)
    return out
