"""Which storage format each matrix gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Protocol

import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor
from lamina.ops.quantised import FP4_TENSOR_RANGE

# "precise" is for the small matrices whose results pick among options, such as routers.
Role = Literal["linear", "expert", "head", "table", "precise"]


class FormatChooser(Protocol):
    def assign(self, rows: LazyTensor, role: Role, stored_in_fp8: bool, stored_scales: LazyTensor | None) -> LazyTensor:
        """The rows, with their format and any scales that it must use."""


@dataclass(frozen=True)
class Formats:
    """None is the model's dtype."""

    linear: str | None = None
    expert: str | None = None
    head: str | None = None

    @classmethod
    def named(cls, quant: str | None, nvfp4_experts: bool = False) -> "Formats":
        # A head in fp8 would cause most of the model's error.
        return cls(quant, "nvfp4" if nvfp4_experts else quant, quant and "int8")

    def assign(self, rows: LazyTensor, role: Role, stored_in_fp8: bool, stored_scales: LazyTensor | None) -> LazyTensor:
        chosen = {"precise": "float32", "table": None}.get(role, getattr(self, role, None))
        if stored_in_fp8 and chosen in (None, "fp8"):
            return replace(rows, format="fp8", scales=stored_scales)
        if chosen == "nvfp4":
            return replace(rows, format=chosen, scales=one_scale(rows, lambda: peak_of(rows) / FP4_TENSOR_RANGE))
        return replace(rows, format=chosen)


def peak_of(rows: LazyTensor) -> Tensor:
    return torch.stack([extreme.abs() for block in rows.blocks() for extreme in block.aminmax()]).max().float()


def one_scale(rows: LazyTensor, find: Callable[[], Tensor]) -> LazyTensor:
    """The same for every row, and found only when the rows are read."""
    found = cache(find)
    return LazyTensor(rows.outputs, 1, lambda start, stop: found().expand(stop - start, 1))
