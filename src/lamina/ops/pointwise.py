"""Activations, and other functions of single elements."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lamina.ops.op import Op

QUICK_GELU_SLOPE = 1.702
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x),
    "sigmoid": torch.sigmoid,
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


@dataclass(frozen=True)
class Gating:
    """A gated MLP's activation(gate) * up, such as SwiGLU. Experts without a gate have no limit or offset."""

    activation: str
    width: int  # the intermediate size
    limit: float | None = None  # clamps the gate from above, and up from both sides
    up_offset: float = 0.0  # is added to up after that


@Op
def activate(x: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x)


@Op
def gated_activation(gate_up: Tensor, gating: Gating) -> Tensor:
    """From [..., 2 * width] to [..., width]."""
    gate, up = gate_up.chunk(2, dim=-1)
    if gating.limit:
        gate = gate.clamp(max=gating.limit)
        up = up.clamp(-gating.limit, gating.limit)
    if gating.up_offset:
        up = up + gating.up_offset
    return ACTIVATIONS[gating.activation](gate) * up


@Op
def gate(x: Tensor, gates: Tensor, activation: str, residual: Tensor | None = None) -> Tensor:
    """x * activation(gates), for [tokens, dim] or [tokens, heads, dim]. The gates' dim may be 1."""
    y = x * ACTIVATIONS[activation](gates)
    return y if residual is None else y + residual


@Op
def scale(x: Tensor, factor: float) -> Tensor:
    return x * factor


@Op
def add(x: Tensor, residual: Tensor) -> Tensor:
    return x + residual


@Op
def soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap


@Op
def scale_by_position(q: Tensor, positions: Tensor, scale: float, period: float) -> Tensor:
    """Llama 4's attention temperature tuning, on [tokens, heads, dim]."""
    factors = 1 + scale * torch.log1p(torch.floor((positions + 1).float() / period))
    return q * factors.to(q.dtype)[:, None, None]


@Op
def tap(x: Tensor, observer: Callable[[Tensor], object]) -> Tensor:
    """Calls `observer` with x at every step, even when a tape is replayed."""
    observer(x)
    return x
