"""Matrix products, with their bias, activation and residual fused in."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.matrix import PANEL, Matrix, round_up
from lamina.ops.tape import Tape

GATE_BLOCK = PANEL // 2  # A gated matrix alternates this many gate rows with this many up rows.

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


@Op
def linear(
    x: Tensor,  # [tokens, inputs]
    weight: Matrix,
    bias: Tensor | None = None,  # padded to whole panels
    activation: str = "identity",
    residual: Tensor | None = None,
) -> Tensor:
    y = ACTIVATIONS[activation](_affine(x, weight, bias))
    return y if residual is None else y + residual


@Op
def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None, activation: str, width: int) -> Tensor:
    """activation(gate(x)) * up(x), as [tokens, width], from one matrix that holds both."""
    gate, up = _affine(x, weight, bias).view(len(x), -1, 2, GATE_BLOCK).unbind(2)
    return (ACTIVATIONS[activation](gate) * up).flatten(1)[:, :width]


def _affine(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    y = torch.cat([x @ weight.read(start, stop).T for start, stop in weight.blocks()], dim=1)
    return y if bias is None else y + bias[: weight.outputs]


@linear.kernel
def _native_linear(
    tape: Tape,
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    activation: str = "identity",
    residual: Tensor | None = None,
    gated_width: int | None = None,
) -> Tensor | None:
    if not weight.packed:
        return None
    tokens, width = len(x), gated_width or weight.outputs
    out, workspace = tape.empty(tokens, width), tape.empty(tokens, round_up(weight.inputs, native.lib.CHUNK))
    entry = native.lib.Linear(
        x=tape.address(x, tokens, weight.inputs, strided=1),
        tokens=tokens,
        x_stride=x.stride(0),
        weight=weight.describe(tape),
        bias=tape.address(bias, round_up(weight.outputs, PANEL)),
        activation=native.lib.Activation[activation],
        gated=gated_width is not None,
        residual=tape.address(residual, tokens, width),
        out=out.data_ptr(),
        width=width,
        workspace=workspace.data_ptr(),
    )
    tape.add(entry)
    return out


@gated_linear.kernel
def _(tape: Tape, x: Tensor, weight: Matrix, bias: Tensor | None, activation: str, width: int) -> Tensor | None:
    native.check(weight.outputs == 2 * round_up(width, GATE_BLOCK), "a gate and an up row for every output")
    return _native_linear(tape, x, weight, bias, activation, gated_width=width)
