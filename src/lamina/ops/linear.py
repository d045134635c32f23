"""Matrix products, with their bias, activation and residual fused in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.matrix import CHUNK, PANEL, PackedWeight, round_up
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


@dataclass(frozen=True)
class Gating:
    """activation(gate) * up, as [tokens, width]."""

    activation: str
    width: int
    limit: float | None = None  # caps the gate from above, and up from both sides

    @property
    def rows(self) -> int:
        return 2 * round_up(self.width, GATE_BLOCK)

    def __call__(self, both: Tensor) -> Tensor:
        gate, up = both.unflatten(-1, (-1, 2, GATE_BLOCK)).unbind(-2)
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return (ACTIVATIONS[self.activation](gate) * up).flatten(-2)[..., : self.width]

    def fields(self) -> dict[str, Any]:
        activation = native.lib.Activation[self.activation]
        return {"gated": True, "activation": activation, "width": self.width, "limit": self.limit or 0.0}


@Op
def linear(
    x: Tensor,  # [tokens, inputs]
    weight: PackedWeight,
    bias: Tensor | None = None,  # padded to whole panels
    activation: str = "identity",
    residual: Tensor | None = None,
) -> Tensor:
    y = ACTIVATIONS[activation](_affine(x, weight, bias))
    return y if residual is None else y + residual


@linear.kernel
def _(
    tape: Tape,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    activation: str = "identity",
    residual: Tensor | None = None,
) -> Tensor | None:
    fields = {
        "activation": native.lib.Activation[activation],
        "residual": tape.address(residual, len(x), weight.outputs),
    }
    return _multiply(tape, x, weight, bias, width=weight.outputs, **fields)


@Op
def gated_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None, gating: Gating) -> Tensor:
    """From one matrix that holds both the gate and the up projection."""
    return gating(_affine(x, weight, bias))


@gated_linear.kernel
def _(tape: Tape, x: Tensor, weight: PackedWeight, bias: Tensor | None, gating: Gating) -> Tensor | None:
    native.check(weight.outputs == gating.rows, "a gate and an up row for every output")
    return _multiply(tape, x, weight, bias, **gating.fields())


@Op
def grouped_linear(x: Tensor, weight: PackedWeight, width: int) -> Tensor:
    """From [tokens, groups, inputs] to [tokens, groups, width]. Each group has whole panels of its own."""
    rows = round_up(width, PANEL)
    return torch.stack([weight.product(x[:, g], g * rows, g * rows + width) for g in range(x.shape[1])], dim=1)


@grouped_linear.kernel
def _(tape: Tape, x: Tensor, weight: PackedWeight, width: int) -> Tensor | None:
    native.check(weight.outputs == x.shape[1] * round_up(width, PANEL), "whole panels for every group")
    return _multiply(tape, x, weight, None, width=width)


def _affine(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    y = weight.product(x)
    return y if bias is None else y + bias[: weight.outputs].to(y.dtype)


def _multiply(tape: Tape, x: Tensor, weight: PackedWeight, bias: Tensor | None, **fields: Any) -> Tensor | None:
    if not weight.packed:
        return None
    out = tape.empty(*x.shape[:-1], fields["width"])
    entry, _workspace = describe_product(tape, x, weight, out, **fields)
    entry.bias = tape.address(bias, round_up(weight.outputs, PANEL))
    tape.add(entry)
    return out


def describe_product(tape: Tape, x: Tensor, weight: PackedWeight, out: Tensor, **fields: Any) -> tuple[Any, Tensor]:
    """A Linear entry, and its workspace, which must be held until the entry is on the tape."""
    native.check(x.dim() in (2, 3), "[tokens, inputs] or [tokens, groups, inputs]")
    workspace = tape.empty(*x.shape[:-1], round_up(weight.inputs, CHUNK))
    entry = native.lib.Linear(
        x=tape.address(x, *x.shape[:-1], weight.inputs, strided=x.dim() - 1),
        tokens=len(x),
        x_stride=x.stride(0),
        groups=x.shape[1:-1].numel(),
        x_group_stride=x.stride(-2),
        weight=tape.described(weight),
        dot=native.lib.Dot[tape.kernels.dot_for(weight.format)],
        as_narrow=tape.kernels.as_narrow,
        out=out.data_ptr(),
        workspace=workspace.data_ptr(),
        **fields,
    )
    return entry, workspace
