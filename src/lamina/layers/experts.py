"""The ways in which checkpoints store a mixture's experts, and a rank's share of them."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lamina import ops
from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.layers.mlp import NUMBERED_PROJECTIONS, PROJECTIONS
from lamina.layers.weights import Weights


def load_experts(
    weights: Weights, num_experts: int, hidden_size: int, gating: ops.Gating, transposed: bool = False
) -> ops.Experts:
    return stack_experts(weights, open_experts(weights, num_experts, hidden_size, gating.width, transposed), gating)


def open_experts(
    weights: Weights, num_experts: int, hidden_size: int, width: int, transposed: bool = False
) -> list[list[LazyTensor]]:
    """From a matrix for each projection of each expert, or from two tensors that hold them all."""
    weights = weights.with_role("expert")

    def projections(index: int) -> list[LazyTensor]:
        if transposed or weights.has("gate_up_proj"):
            stack = (index, num_experts)
            gate_up = weights.matrix("gate_up_proj", 2 * width, hidden_size, transposed, stack)
            return [*gate_up.split_rows(2), weights.matrix("down_proj", hidden_size, width, transposed, stack)]
        expert = weights / index
        names = NUMBERED_PROJECTIONS if expert.has("w2.weight") or expert.has("w1.weight") else PROJECTIONS
        shapes = [(width, hidden_size), (width, hidden_size), (hidden_size, width)]
        return [(expert / name).matrix("weight", *shape) for name, shape in zip(names, shapes, strict=True)]

    return weights.experts(num_experts, projections)


def load_plain_experts(weights: Weights, num_experts: int, hidden_size: int, gating: ops.Gating) -> ops.Experts:
    """Without a gate projection."""
    weights = weights.with_role("expert")

    def matrix(index: int, name: str, rows: int, columns: int) -> LazyTensor:
        if weights.has(name):
            return weights.matrix(name, rows, columns, stack=(index, num_experts))
        return (weights / index / name).matrix("weight", rows, columns)

    def projections(index: int) -> list[LazyTensor]:
        width = gating.width
        return [matrix(index, "up_proj", width, hidden_size), matrix(index, "down_proj", hidden_size, width)]

    return stack_experts(weights, weights.experts(num_experts, projections), gating)


def stack_experts(
    weights: Weights,
    experts: Sequence[Sequence[LazyTensor]],  # each one's gate, if it has one, up and down
    gating: ops.Gating,
    biases: tuple[Tensor, Tensor] | None = None,  # [experts, gate or up, width] and [experts, hidden]
) -> ops.Experts:
    shard = weights.sharding.mlp
    expert_parallel = weights.sharding.expert_parallel
    local = shard.split(len(experts), "experts") if expert_parallel else range(len(experts))
    features = range(gating.width) if expert_parallel else shard.split_mlp(gating.width)
    own = experts[local.start : local.stop]
    ups = concat_rows(*(up.slice_rows(features) for expert in own for up in expert[:-1]))
    downs = concat_rows(*(expert[-1].slice_columns(features) for expert in own))
    stacked = ops.Experts(
        weights.create_weight(ups, len(local), gated=len(own[0]) == 3),
        weights.create_weight(downs, len(local)),
        replace(gating, width=len(features)),
        local,
    )
    if biases is None:
        return stacked
    gate_up_bias = weights.register(biases[0][local][:, :, features].flatten(1).contiguous())
    down_bias = weights.register(biases[1][local]) if expert_parallel or shard.rank == 0 else None
    return replace(stacked, gate_up_bias=gate_up_bias, down_bias=down_bias)
