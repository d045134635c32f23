"""A mixture of experts, and the ways in which checkpoints store one."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from lamina import ops
from lamina.checkpoint.lazy import LazyTensor, gated, in_whole_panels, stacked
from lamina.checkpoint.weights import Weights
from lamina.errors import CheckpointError
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear
from lamina.layers.mlp import MLP
from lamina.ops.collective import Ranks

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_PROJECTIONS = ("w1", "w3", "w2")


class Router(Layer):
    """`table` is [vocab, top_k], for a router that chooses by token id."""

    def __init__(
        self, weights: Weights, hidden: int, routing: ops.Routing, bias: str = "", table: Tensor | None = None
    ):
        super().__init__()
        choosable = routing.experts // max(1, routing.groups) * routing.top_groups
        if not (1 <= routing.top_groups <= routing.groups and routing.experts % routing.groups == 0):
            raise CheckpointError(f"the config cannot choose {routing.top_groups} of {routing.groups} expert groups")
        if not 1 <= routing.top_k <= choosable:
            raise CheckpointError(f"the config sends each token to {routing.top_k} of {choosable} experts")
        self.gate = Linear.load(weights.used_as("precise"), hidden, routing.experts)
        self.routing, self.table = routing, table
        self.bias = weights.keep(weights.small(bias, routing.experts)) if bias else None
        # For benchmarks, and to be set before any step is recorded.
        self.forced: Tensor | None = None  # int32 [tokens, top_k]: replaces the choice
        self.observer: Callable[[Tensor], object] | None = None  # sees each step's choice

    def forward(self, x: Tensor, step: ops.ForwardBatch) -> tuple[Tensor, Tensor]:
        forced = (
            self.forced if self.forced is not None or self.table is None else ops.select(self.table, step.token_ids)
        )
        choices, weights = ops.route(self.gate(x), self.routing, self.bias, forced)
        return ops.tap(choices, self.observer) if self.observer else choices, weights

    def own_cost(self, work: Work) -> Cost:
        return Cost(0 if self.bias is None else self.bias.nbytes)


class MoE(Layer):
    def __init__(self, router: Router, experts: ops.Experts, ranks: Ranks, shared: MLP | None = None) -> None:
        super().__init__()
        self.router, self.experts, self.ranks, self.shared = router, experts, ranks, shared
        if shared:
            shared.down.ranks = Ranks()  # One sum over the ranks serves both.

    def forward(self, x: Tensor, step: ops.ForwardBatch, residual: Tensor | None = None) -> Tensor:
        residual = self.ranks.own_part(residual)
        if self.shared:
            residual = self.shared(x, step, residual)
        choices, weights = self.router(x, step)
        return self.ranks.total(ops.experts(self.experts.up.admit(x), choices, weights, self.experts, residual))

    def own_cost(self, work: Work) -> Cost:
        bank, routing = self.experts, self.router.routing
        share = routing.top_k / routing.experts  # of the tokens that an expert gets, under even routing
        hit = work.experts_hit.get(self.router, len(bank.held) * (1 - (1 - share) ** work.tokens))
        flops = 6 * work.tokens * work.data_parallel * share * len(bank.held) * bank.gating.width * bank.up.inputs
        return Cost(round((bank.up.nbytes + bank.down.nbytes) * hit / len(bank.held)), round(flops))


def load_experts(
    weights: Weights, count: int, hidden: int, gating: ops.Gating, transposed: bool = False
) -> ops.Experts:
    """From a matrix for each projection of each expert, or from two tensors that hold them all."""
    weights, width = weights.used_as("expert"), gating.width

    def projections(index: int) -> tuple[LazyTensor, ...]:
        if transposed or weights.has("gate_up_proj"):
            both = weights.rows("gate_up_proj", 2 * width, hidden, transposed, of=(index, count))
            down = weights.rows("down_proj", hidden, width, transposed, of=(index, count))
            return both.part(0, width), both.part(width, 2 * width), down
        own, shapes = weights / index, [(width, hidden), (width, hidden), (hidden, width)]
        names = NUMBERED_PROJECTIONS if own.has("w2.weight") or own.has("w1.weight") else PROJECTIONS
        return tuple((own / name).rows("weight", *shape) for name, shape in zip(names, shapes, strict=True))

    ranks, whole = weights.sharding.mlp, weights.sharding.whole_experts
    held, own = (ranks.share(count, "experts"), range(width)) if whole else (range(count), ranks.share_width(width))
    parts = [projections(index) for index in range(count)][held.start : held.stop]
    up = weights.matrix(stacked(*(gated(gate.pick(own), up.pick(own)) for gate, up, _ in parts)))
    down = weights.matrix(stacked(*(in_whole_panels(down.columns(own)) for _, _, down in parts)))
    return ops.Experts(up, down, replace(gating, width=len(own)), held)
