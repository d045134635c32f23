"""A mixture of experts (MoE), and the ways in which checkpoints store one."""

from dataclasses import replace

from torch import Tensor

from lamina import ops
from lamina.checkpoint.joining import concat_rows
from lamina.checkpoint.lazy import LazyTensor
from lamina.distributed.sharding import Shard
from lamina.errors import CheckpointError
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear, reduce_over
from lamina.layers.mlp import MLP
from lamina.layers.weights import Weights

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")


class Router(Layer):
    def __init__(
        self, gate: Linear, routing: ops.Routing, bias: Tensor | None = None, hash_table: Tensor | None = None
    ) -> None:
        """`hash_table` is [vocab, top_k], for a router that chooses by token id."""
        super().__init__()
        self.gate = gate
        self.routing = routing
        self.bias = bias
        self.hash_table = hash_table

    @classmethod
    def load(
        cls,
        weights: Weights,
        hidden_size: int,
        routing: ops.Routing,
        bias_name: str | None = None,
        hash_table: Tensor | None = None,
    ) -> "Router":
        if not 1 <= routing.top_groups <= routing.num_groups or routing.num_experts % routing.num_groups:
            raise CheckpointError(
                f"the config cannot choose {routing.top_groups} of {routing.num_groups} expert groups"
            )
        candidates = routing.num_experts // routing.num_groups * routing.top_groups
        if not 1 <= routing.top_k <= candidates:
            raise CheckpointError(f"the config sends each token to {routing.top_k} of {candidates} experts")
        gate = Linear.load(weights.with_role("float32"), hidden_size, routing.num_experts)
        bias = weights.register(weights.tensor(bias_name, routing.num_experts)) if bias_name else None
        return cls(gate, routing, bias, hash_table)

    def forward(self, x: Tensor, batch: ops.ForwardBatch) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights."""
        fixed_ids = self.fixed_ids(batch)
        return ops.route(self.gate(x), self.routing, self.bias, fixed_ids)

    def fixed_ids(self, batch: ops.ForwardBatch) -> Tensor | None:
        """Each token's experts, where they do not depend on the scores."""
        return None if self.hash_table is None else ops.select(self.hash_table, batch.wanted_rows(batch.token_ids))

    def own_cost(self, work: Work) -> Cost:
        return Cost(0 if self.bias is None else self.bias.nbytes)


class MoE(Layer):
    def __init__(self, router: Router, experts: ops.Experts, shard: Shard, shared: MLP | None = None) -> None:
        super().__init__()
        self.router = router
        self.experts = experts
        self.shard = shard
        self.shared = shared

    def forward(self, x: Tensor, batch: ops.ForwardBatch, residual: Tensor | None = None) -> Tensor:
        residual = self.shard.on_first_rank(residual)
        if self.shared:  # One all-reduce, below, serves the shared expert and the routed ones.
            residual = self.shared(x, batch, residual, reduce_results=False)
        topk_ids, topk_weights = self.router(x, batch)
        x = self.experts.gate_up.prepare_input(x)
        return reduce_over(self.shard, ops.experts(x, topk_ids, topk_weights, self.experts, residual))

    def own_cost(self, work: Work) -> Cost:
        experts = self.experts
        num_local = len(experts.local)
        routing = self.router.routing
        token_share = routing.top_k / routing.num_experts  # that an expert gets, under even routing
        expected_hit = num_local * (1 - (1 - token_share) ** work.tokens)
        hit = work.experts_hit.get(self.router, expected_hit)
        nbytes = (experts.gate_up.nbytes + experts.down.nbytes) * hit / num_local
        rows = work.tokens * work.data_parallel_size * token_share * num_local
        return Cost(round(nbytes), round(6 * rows * experts.gating.width * experts.gate_up.in_features))


def load_experts(
    weights: Weights, num_experts: int, hidden_size: int, gating: ops.Gating, transposed: bool = False
) -> ops.Experts:
    """From a matrix for each projection of each expert, or from two tensors that hold them all."""
    weights = weights.with_role("expert")
    width = gating.width

    def projections(index: int) -> list[LazyTensor]:
        if transposed or weights.has("gate_up_proj"):
            stack = (index, num_experts)
            gate_up = weights.matrix("gate_up_proj", 2 * width, hidden_size, transposed, stack)
            return [*gate_up.split_rows(2), weights.matrix("down_proj", hidden_size, width, transposed, stack)]
        expert = weights / index
        names = MIXTRAL_PROJECTIONS if expert.has("w2.weight") or expert.has("w1.weight") else PROJECTIONS
        shapes = [(width, hidden_size), (width, hidden_size), (hidden_size, width)]
        return [(expert / name).matrix("weight", *shape) for name, shape in zip(names, shapes, strict=True)]

    shard = weights.sharding.mlp
    if weights.sharding.expert_parallel:
        local_experts = shard.split(num_experts, "experts")
        local_features = range(width)
    else:
        local_experts = range(num_experts)
        local_features = shard.split_mlp(width)
    every_expert = [projections(index) for index in range(num_experts)]  # Each rank checks them all.
    gates_and_ups = []
    downs = []
    for gate, up, down in every_expert[local_experts.start : local_experts.stop]:
        gates_and_ups += [gate.slice_rows(local_features), up.slice_rows(local_features)]
        downs.append(down.slice_columns(local_features))
    return ops.Experts(
        weights.create_weight(concat_rows(*gates_and_ups), len(local_experts), gated=True),
        weights.create_weight(concat_rows(*downs), len(local_experts)),
        replace(gating, width=len(local_features)),
        local_experts,
    )
