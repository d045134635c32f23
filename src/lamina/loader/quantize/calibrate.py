"""Rounds a model's matrices in the order that it uses them, each to fit the inputs that it will really get.

Every layer runs twice on the calibration text: first as it was, on the original model's hidden states, and then on
those of the model rounded so far. In that second run each matrix is rounded just before it is multiplied. Its aim
is the original model's output, so that it also makes up for the errors of the matrices before it.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lamina import ops
from lamina.layers.linear import GatedLinear, Linear
from lamina.layers.moe import MoE
from lamina.loader.quantize.editable import Matrix
from lamina.loader.quantize.gptq import Hessian, gram
from lamina.loader.quantize.grids import Grid
from lamina.loader.quantize.layerwise import LayerwiseModel
from lamina.quant import QuantizedTensor

# The share of the earlier matrices' error that a matrix makes up for. All of it would fit the text too closely.
CORRECTION = 0.5
PRIOR_TOKENS = 256  # An expert may get few tokens or none, so it also sees this many of any.
HEAD_ROWS = 2**14  # that are rounded at once


@dataclass
class Inputs:
    """The arguments of a linear layer."""

    x: Tensor
    residual: Tensor | None = None


@dataclass
class Calibration:
    model: LayerwiseModel
    matrices: Mapping[str, Matrix]
    grids: Mapping[str, Grid]  # of the matrices to round
    save: Callable[[Matrix, QuantizedTensor], None]

    def run(self, windows: list[list[int]], head: Matrix, progress: Callable[[float], None]) -> None:
        original = self.model.embed(windows)
        rounded = original
        for index, (layer, run) in enumerate(self.model.layers(windows)):
            progress(index / self.model.num_layers)
            recorded: dict[nn.Module, Inputs] = {}
            with _before_each(layer, (Linear, GatedLinear), partial(_record, recorded)):
                original = run(original)
            with (
                _before_each(layer, (Linear, GatedLinear), partial(self._round_linear, recorded)),
                _before_each(layer, MoE, self._round_experts),
            ):
                rounded = run(rounded)
        self._round_head(head, self.model.normalized(rounded))

    def _round_linear(self, recorded: dict[nn.Module, Inputs], linear: Linear, *arguments: Any) -> None:
        original = recorded.pop(linear)
        actual = Inputs(*arguments)
        matrices = [self.matrices[name] for name in linear.weight.names if name in self.grids]
        if not matrices:
            return
        hessian = Hessian(gram(actual.x), matrices[0].name)
        weight = torch.cat([matrix.read_original() for matrix in matrices])
        # Least squares gives the change of the weights that brings the output back to the original's.
        missing = torch.linalg.multi_dot([weight, (original.x - actual.x).T, actual.x])
        if original.residual is not None and actual.residual is not None:
            missing.addmm_((original.residual - actual.residual).T, actual.x)
        self._round(matrices, weight.add_(hessian.solve(missing), alpha=CORRECTION), hessian)
        self._reload(linear.weight)

    def _round_experts(self, moe: MoE, x: Tensor, *_: Any) -> None:
        experts = moe.experts
        router = moe.router
        chosen = ops.route(ops.linear(x, router.gate.weight), router.routing, router.bias, None)[0]
        any_tokens = x[:: max(1, len(x) // PRIOR_TOKENS)]
        each = len(experts.gate_up.names) // len(experts.down.names)  # 1 for experts without a gate
        for index, down_name in enumerate(experts.down.names):
            inputs = torch.cat([x[(chosen == index).any(1)], any_tokens])
            gate_and_up = [self.matrices[name] for name in experts.gate_up.names[each * index : each * (index + 1)]]
            weight = torch.cat([matrix.read_original() for matrix in gate_and_up])
            rounded = self._round(gate_and_up, weight, Hessian(gram(inputs), down_name))
            intermediate = experts.activate(inputs @ rounded.T)
            down = self.matrices[down_name]
            self._round([down], down.read_original(), Hessian(gram(intermediate), down_name))
        self._reload(experts.gate_up)
        self._reload(experts.down)

    def _round_head(self, head: Matrix, x: Tensor) -> None:
        """It makes up for no other error, because it may be the embedding too."""
        hessian = Hessian(gram(x), head.name)
        starts = range(0, head.original.rows, HEAD_ROWS)
        blocks = (head.read(start, min(start + HEAD_ROWS, head.original.rows)) for start in starts)
        self.save(head, QuantizedTensor.combine_rows([hessian.round(rows, self.grids[head.name]) for rows in blocks]))

    def _round(self, matrices: Sequence[Matrix], weight: Tensor, hessian: Hessian) -> Tensor:
        """`weight` has their rows, one matrix below another. Returns what they become."""
        results = []
        for grid, alike in itertools.groupby(matrices, key=lambda matrix: self.grids[matrix.name]):
            group = list(alike)
            sizes = [matrix.original.rows for matrix in group]
            rounded = hessian.round(weight[: sum(sizes)], grid)
            weight = weight[sum(sizes) :]
            for matrix, part in zip(group, rounded.split_rows(sizes), strict=True):
                self.save(matrix, part)
                matrix.replacement = part
            results.append(rounded.dequantize())
        return torch.cat(results)

    def _reload(self, weight: ops.PackedWeight) -> None:
        self.model.reload(weight)
        for name in weight.names:
            self.matrices[name].replacement = None


def _record(recorded: dict[nn.Module, Inputs], linear: Linear, *arguments: Any) -> None:
    recorded[linear] = Inputs(*arguments)


@contextmanager
def _before_each(layer: nn.Module, kinds: Any, visit: Callable[..., None]) -> Iterator[None]:
    """Calls `visit` with a module and its positional arguments, whenever one of these kinds is about to run."""
    with ExitStack() as hooks:
        for module in layer.modules():
            if isinstance(module, kinds):
                hooks.enter_context(module.register_forward_pre_hook(lambda module, args: visit(module, *args)))
        yield
