"""Stands in for a model's matrices. Each looks like float32, keeps its storage format, and multiplies as an op."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from lamina import ops
from lamina.checkpoint.formats import Role
from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.weights import Weights
from lamina.layers.cost import Cost

ROUTER = re.compile(r"\.(gate|router)\.weight$")
PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm)


class Holder:
    """A matrix, or a stack of experts' matrices. Trial runs show how the model uses it, and so how to pack it."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.shape = name, tensor.shape
        self.uses: set[str] = set()  # "linear", "transposed", "lookup" or "other"
        self.hit: set[int] = set()  # the matrices that have been multiplied
        self.per_token = 1  # how many of them one token uses
        self._stack: Tensor | None = tensor.reshape(-1, *tensor.shape[-2:])
        self._matrices: list[ops.PackedWeight] = []
        self._transposed = False

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._matrices) if self._stack is None else self._stack.nbytes

    def pack(self, weights: Weights, is_head: bool) -> None:
        stack, self._transposed = self._stack, self.uses == {"transposed"}
        assert stack is not None
        if self._transposed or (self.uses and self.uses <= {"linear", "lookup"}):
            role: Role = "expert" if len(self.shape) == 3 else "table" if self.uses == {"lookup"} else "linear"
            role = "head" if is_head else "precise" if ROUTER.search(self.name) else role
            for part in stack:
                rows = replace(
                    LazyTensor.of(part.T if self._transposed else part), names=(self.name.removesuffix(".weight"),)
                )
                self._matrices.append(weights.matrix(weights.loader.formats.assign(rows, role, False, None)))
            weights.loader.load()
            self._stack = None
        elif self.uses:
            weights.keep(stack)

    def dense(self, index: int | None) -> Tensor:
        if self._stack is not None:
            return (self._stack.view(self.shape) if index is None else self._stack[index]).float()
        chosen = self._matrices if index is None else [self._matrices[index]]
        stack = torch.stack([torch.cat([matrix.read(*block) for block in matrix.blocks()]) for matrix in chosen])
        return (stack.mT if self._transposed else stack).reshape(self.shape[0 if index is None else 1 :])

    def product(self, x: Tensor, index: int | None, transposed: bool) -> Tensor:
        self.uses.add("transposed" if transposed else "linear")
        self.hit.add(index or 0)
        if self._stack is not None or transposed != self._transposed or not x.numel():
            return x.float() @ (self.dense(index) if transposed else self.dense(index).T)
        matrix = self._matrices[index or 0]
        y = ops.linear(matrix.admit(x.reshape(-1, x.shape[-1]).float().contiguous()), matrix)
        return y.reshape(*x.shape[:-1], -1)

    def lookup(self, ids: Tensor) -> Tensor:
        self.uses.add("lookup")
        if self._stack is not None:
            return self._stack[0][ids].float()
        return self._matrices[0].gather(ids.flatten()).view(*ids.shape, -1)

    def cost(self, tokens: int) -> Cost:
        if self.uses <= {"lookup"}:
            return Cost(tokens * self.nbytes // self.shape[0] if self.uses else 0)
        count = self.shape[:-2].numel()
        share = 1 if "other" in self.uses else self.per_token / count
        hit = 1 - (1 - share) ** tokens  # under even routing
        return Cost(round(self.nbytes * hit), round(2 * tokens * share * self.shape.numel()))


class StandIn(Tensor):
    holder: Holder
    index: int | None  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, holder: Holder, index: int | None = None) -> "StandIn":
        self = Tensor._make_wrapper_subclass(cls, holder.shape[0 if index is None else 1 :], dtype=torch.float32)
        self.holder, self.index = holder, index
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = None if kwargs and func is not functional.embedding else cls._shortcut(func, *args)
            return func(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def widen(weight: StandIn) -> Tensor:
            weight.holder.uses.add("other")
            return weight.holder.dense(weight.index)

        args, kwargs = tree_map_only(StandIn, widen, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def _shortcut(
        cls, func: Any, first: Any = None, second: Any = None, third: Any = None, *rest: Any
    ) -> Tensor | None:
        def is_matrix(value: Any) -> bool:
            return isinstance(value, StandIn) and value.dim() == 2

        if func is functional.linear and is_matrix(second):
            y = second.holder.product(first, second.index, transposed=False)
            return y if third is None else y + third
        if func in PRODUCTS and is_matrix(second):
            return second.holder.product(first, second.index, transposed=True)
        if func is torch.addmm and is_matrix(third):
            return third.holder.product(second, third.index, transposed=True) + first
        if func is functional.embedding and is_matrix(second):
            return second.holder.lookup(first)
        if func is Tensor.__getitem__ and isinstance(first, StandIn) and first.dim() == 3:
            is_index = isinstance(second, int) or (isinstance(second, Tensor) and second.dim() == 0)
            return cls(first.holder, int(second)) if is_index else None
        return None


def replace_matrices(model: nn.Module) -> list[Holder]:
    """Every other parameter becomes float32."""
    holders: dict[Tensor, Holder] = {}  # Tied parameters share one.
    for prefix, module in model.named_modules():
        for name, parameter in list(module._parameters.items()):
            if parameter is None or not parameter.is_floating_point():
                continue
            if parameter.dim() in (2, 3) and not isinstance(module, nn.Conv1d):
                holder = holders.setdefault(parameter, Holder(f"{prefix}.{name}", parameter.detach()))
                module._parameters[name] = StandIn(holder)
            else:
                parameter.data = parameter.data.float()
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_floating_point():
                module._buffers[name] = buffer.float()
    return list(holders.values())
