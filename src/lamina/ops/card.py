"""The ops on a GPU. Activations stay float32, and products run on the tensor cores in the weights' own precision."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lamina import ops
from lamina.ops import static
from lamina.ops.dispatch import Forms, Op
from lamina.ops.fp8_rows import Fp8Rows
from lamina.ops.grouped import grouped_experts
from lamina.ops.kv_formats import is_scaled
from lamina.ops.linear import ACTIVATIONS
from lamina.ops.native import dtype_name
from lamina.ops.quantised import QuantisedMatrix

FIRST_WITH_FP8 = (8, 9)
GROUPED_MM_GENERATIONS = (9, 10)  # Elsewhere PyTorch loops over the groups on the host.


@dataclass(frozen=True)
class Card:
    device: torch.device
    capability: tuple[int, int]
    dtype: torch.dtype = torch.float32  # of the products whose weights have no dtype that tensor cores take
    references: bool = False  # Every op runs on its reference, in float32.
    captures: bool = True  # Off where Python must see each step.

    @property
    def has_fp8(self) -> bool:
        return self.capability >= FIRST_WITH_FP8 and not self.references

    def dot_for(self, matrix: ops.PackedWeight) -> str:
        if self.references:
            return "float32"
        return dtype_name(self.dtype) if isinstance(matrix, QuantisedMatrix) else matrix.format

    def forms(self, padded: bool) -> Forms:
        """A padded step has a fixed shape and serves any rows and positions. Another knows its runs on the host."""
        if self.references:
            return Forms({})
        has_grouped_mm = self.capability[0] in GROUPED_MM_GENERATIONS
        own: dict[Op[..., Any], Callable[..., Any]] = {
            ops.linear: self._linear,
            ops.gated_linear: lambda x, weight, bias, gating: gating(self._affine(x, weight, bias)),
            ops.grouped_linear: self._grouped_linear,
            ops.norm: _norm,
            ops.experts: partial(grouped_experts, dtype=self.dtype, has_grouped_mm=has_grouped_mm),
            ops.attention: partial(self._attention, static.attention if padded else _attention_by_runs),
        }
        return Forms(static.FORMS | own if padded else own | {ops.rope_store: _rope_store})

    def _linear(
        self,
        x: Tensor,
        weight: ops.PackedWeight,
        bias: Tensor | None = None,
        activation: str = "identity",
        residual: Tensor | None = None,
    ) -> Tensor:
        y = ACTIVATIONS[activation](self._affine(x, weight, bias))
        return y if residual is None else y + residual

    def _affine(self, x: Tensor, weight: ops.PackedWeight, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Fp8Rows):
            y = weight.scaled_product(x)
        elif isinstance(weight, QuantisedMatrix):
            x = x.to(self.dtype)
            y = torch.cat([x @ weight.read(*block).to(self.dtype).T for block in weight.blocks()], dim=1)
        else:
            y = x.to(weight.dtype) @ weight.data.T
        return y.float() if bias is None else y + bias[: weight.outputs]

    def _grouped_linear(self, x: Tensor, weight: ops.PackedWeight, width: int) -> Tensor:
        groups = weight.groups(x.shape[1], torch.arange(x.shape[1], device=x.device))[:, :width].to(self.dtype)
        return (x.to(self.dtype).transpose(0, 1) @ groups.mT).transpose(0, 1).contiguous().float()

    def _attention(self, form: Callable[..., Tensor], q: Tensor, kv: ops.KV, *args: Any) -> Tensor:
        stored = kv.keys.data.dtype
        return form(q, kv, *args, dtype=self.dtype if self.dtype == torch.float32 or is_scaled(stored) else stored)


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool, residual: Tensor | None = None
) -> Tensor:
    y = (functional.layer_norm if centred else functional.rms_norm)(x, [x.shape[-1]], weight, eps=eps)
    y = y if bias is None else y + bias
    return y if residual is None else y + residual


def _attention_by_runs(*args: Any, dtype: torch.dtype) -> Tensor:
    """Not on cuDNN, which builds a plan for each new length."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return ops.attention.reference(*args, dtype=dtype)  # type: ignore[misc]


def _rope_store(
    q: Tensor, k: Tensor, v: Tensor | None, rotation: ops.Rotation | None, kv: ops.KV, step: ops.ForwardBatch
) -> Tensor:
    """One scatter serves every row, unless two tokens could meet in a slot."""
    by_run = kv.staged or step.longest_run > kv.keys.slots
    return (ops.rope_store.reference if by_run else static.rope_store)(q, k, v, rotation, kv, step)
