"""Linear layers: plain or column-parallel, row-parallel, gated, and batched by head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from lamina import ops
from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.distributed.sharding import Shard
from lamina.errors import UnsupportedModelError
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.weights import Weights
from lamina.quant import Unquantized

# Takes a checkpoint's matrices, and gives the rows of this rank's one in order. It is applied to the biases too.
ArrangeRows = Callable[..., LazyTensor]

# From the names in configs to those of the ops.
ACTIVATIONS = {
    "linear": "identity",
    "relu": "relu",
    "relu2": "relu2",
    "quick_gelu": "quick_gelu",
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
}


def activation_named(name: str) -> str:
    if name not in ACTIVATIONS:
        raise UnsupportedModelError(f"the activation {name!r}")
    return ACTIVATIONS[name]


def reduce_over(shard: Shard, part: Tensor) -> Tensor:
    """The sum of the ranks' parts."""
    return ops.all_reduce(part, shard.group) if shard.group.world_size > 1 else part


class LinearBase(Layer):
    def __init__(self, weight: ops.PackedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def own_cost(self, work: Work) -> Cost:
        bias_bytes = 0 if self.bias is None else self.bias.nbytes
        flops = 2 * work.tokens * self.weight.spec.num_rows * self.weight.in_features
        return Cost(self.weight.nbytes + bias_bytes, flops)


class Linear(LinearBase):
    def __init__(
        self,
        weight: ops.PackedWeight,
        bias: Tensor | None = None,
        activation: str = "identity",
        shard: Shard | None = None,
    ) -> None:
        """With `shard` it is row-parallel: it holds one rank's input features, and all-reduces its result."""
        super().__init__(weight, bias)
        self.activation = activation
        self.shard = shard or Shard()

    @classmethod
    def load(
        cls,
        weights: Weights,
        in_features: int,
        out_features: int,
        bias: bool = False,
        activation: str = "identity",
        transposed: bool = False,
        arrange: ArrangeRows = concat_rows,
    ) -> "Linear":
        matrix, offset = _open_fused({weights: out_features}, in_features, bias, arrange, transposed)
        return cls(weights.create_weight(matrix), offset, activation)

    @classmethod
    def fused(
        cls,
        weights: Weights,
        in_features: int,
        parts: Mapping[str, int],
        bias: bool = False,
        arrange: ArrangeRows = concat_rows,
    ) -> "Linear | SplitLinear":
        """Several projections of one input, by name and size, with their outputs side by side."""
        matrix, offset = _open_fused({weights / name: size for name, size in parts.items()}, in_features, bias, arrange)
        runs = _runs_of_one_format(matrix.parts)
        if len(runs) < 2 or all(isinstance(part.stored, Unquantized) for part in matrix.parts):
            return cls(weights.create_weight(matrix), offset)
        return SplitLinear([cls(weights.create_weight(concat_rows(*run))) for run in runs], offset)

    @classmethod
    def row_parallel(
        cls,
        weights: Weights,
        shard: Shard,
        local_features: range,
        in_features: int,
        out_features: int,
        bias: bool = False,
        transposed: bool = False,
    ) -> "Linear":
        """The projection that ends a tensor-parallel layer."""
        matrix = weights.matrix("weight", out_features, in_features, transposed)
        weight = weights.create_weight(matrix.slice_columns(local_features))
        offset = shard.on_first_rank(weights.tensor("bias", out_features)) if bias else None
        return cls(weight, None if offset is None else weights.register(offset), shard=shard)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, bias: Tensor | None = None, reduce_results: bool = True
    ) -> Tensor:
        """`bias` replaces its own. Without `reduce_results`, the all-reduce is left to the caller."""
        if bias is None:
            bias = self.bias
        x = self.weight.prepare_input(x)
        y = ops.linear(x, self.weight, bias, self.activation, self.shard.on_first_rank(residual))
        return reduce_over(self.shard, y) if reduce_results else y


class SplitLinear(Layer):
    """Stands for a fused `Linear` where the checkpoint has its projections in different formats."""

    def __init__(self, parts: Sequence[Linear], bias: Tensor | None) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.bias = bias
        self._sizes = [part.weight.out_features for part in parts]

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None:
            bias = self.bias
        biases = [None] * len(self.parts) if bias is None else bias.split(self._sizes)
        return ops.concat(*(part(x, bias=own) for part, own in zip(self.parts, biases, strict=True)))

    def own_cost(self, work: Work) -> Cost:
        return Cost(0 if self.bias is None else self.bias.nbytes)


class GatedLinear(LinearBase):
    """activation(gate_proj(x)) * up_proj(x), in one pass over one weight."""

    def __init__(
        self,
        weights: Weights,
        names: Sequence[str],  # of the two projections, or of one that holds both
        in_features: int,
        gating: ops.Gating,
        local_features: range,
        bias: bool = False,
    ) -> None:
        def arrange(*matrices: LazyTensor) -> LazyTensor:
            halves = matrices if len(matrices) == 2 else matrices[0].split_rows(2)
            return concat_rows(*(half.slice_rows(local_features) for half in halves))

        parts = {weights / name: 2 * gating.width // len(names) for name in names}
        matrix, offset = _open_fused(parts, in_features, bias, arrange)
        super().__init__(weights.create_weight(matrix, gated=True), offset)
        self.gating = replace(gating, width=len(local_features))

    def forward(self, x: Tensor) -> Tensor:
        return ops.gated_linear(self.weight.prepare_input(x), self.weight, self.bias, self.gating)


class GroupedLinear(LinearBase):
    """A batched matmul, with a matrix of its own for each group of [tokens, groups, in_features]."""

    def __init__(self, weights: Weights, matrices: Sequence[LazyTensor]) -> None:
        super().__init__(weights.create_weight(concat_rows(*matrices), num_matrices=len(matrices)))
        self.num_groups = len(matrices)

    def forward(self, x: Tensor) -> Tensor:
        return ops.grouped_linear(self.weight.prepare_input(x), self.weight)


def _open_fused(
    parts: Mapping[Weights, int], in_features: int, bias: bool, arrange: ArrangeRows, transposed: bool = False
) -> tuple[LazyTensor, Tensor | None]:
    matrix = arrange(*(part.matrix("weight", size, in_features, transposed) for part, size in parts.items()))
    if not bias:
        return matrix, None
    biases = [LazyTensor.of(part.tensor("bias", size)[:, None]) for part, size in parts.items()]
    return matrix, next(iter(parts)).register(arrange(*biases).read_floats()[:, 0].clone())


def _runs_of_one_format(parts: Sequence[LazyTensor]) -> list[list[LazyTensor]]:
    runs: list[list[LazyTensor]] = []
    for part in parts:
        if runs and runs[-1][0].can_join(part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return runs
