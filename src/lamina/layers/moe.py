"""A mixture of experts (MoE)."""

from torch import Tensor

from lamina import ops
from lamina.distributed.sharding import Shard
from lamina.errors import CheckpointError
from lamina.layers.cost import Cost, Layer, Work
from lamina.layers.linear import Linear, reduce_over
from lamina.layers.mlp import MLP
from lamina.layers.weights import Weights


def load_choice_bias(weights: Weights, name: str, routing: ops.Routing) -> Tensor:
    """A trained one evens out the load, so a random one must not tip it."""
    return weights.register(weights.tensor(name, routing.num_experts, std=0.001))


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
        has_logit_bias: bool = False,  # Unlike the one with `bias_name`, it affects the weights too.
    ) -> "Router":
        if not 1 <= routing.top_groups <= routing.num_groups or routing.num_experts % routing.num_groups:
            raise CheckpointError(
                f"the config cannot choose {routing.top_groups} of {routing.num_groups} expert groups"
            )
        candidates = routing.num_experts // routing.num_groups * routing.top_groups
        if not 1 <= routing.top_k <= candidates:
            raise CheckpointError(f"the config sends each token to {routing.top_k} of {candidates} experts")
        gate = Linear.load(weights.with_role("float32"), hidden_size, routing.num_experts, has_logit_bias)
        bias = load_choice_bias(weights, bias_name, routing) if bias_name else None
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
    def __init__(
        self,
        router: Router,
        experts: ops.Experts,
        shard: Shard,
        shared: MLP | None = None,
        shared_gate: Linear | None = None,  # gives the logit of the shared expert's weight
    ) -> None:
        super().__init__()
        self.router = router
        self.experts = experts
        self.shard = shard
        self.shared = shared
        self.shared_gate = shared_gate

    def forward(
        self, x: Tensor, batch: ops.ForwardBatch, residual: Tensor | None = None, router_input: Tensor | None = None
    ) -> Tensor:
        residual = self.shard.on_first_rank(residual)
        # One all-reduce, below, serves the shared expert and the routed ones.
        if self.shared and self.shared_gate:
            residual = ops.gate(self.shared(x, batch, reduce_results=False), self.shared_gate(x), "sigmoid", residual)
        elif self.shared:
            residual = self.shared(x, batch, residual, reduce_results=False)
        topk_ids, topk_weights = self.router(x if router_input is None else router_input, batch)
        return reduce_over(self.shard, self.run_experts(x, topk_ids, topk_weights, residual))

    def run_experts(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, residual: Tensor | None) -> Tensor:
        return ops.experts(self.experts.gate_up.prepare_input(x), topk_ids, topk_weights, self.experts, residual)

    def own_cost(self, work: Work) -> Cost:
        experts = self.experts
        num_local = len(experts.local)
        routing = self.router.routing
        token_share = routing.top_k / routing.num_experts  # that an expert gets, under even routing
        expected_hit = num_local * (1 - (1 - token_share) ** work.tokens)
        hit = work.experts_hit.get(self.router, expected_hit)
        stored = (experts.gate_up, experts.down, experts.gate_up_bias, experts.down_bias)
        nbytes = sum(part.nbytes for part in stored if part is not None) * hit / num_local
        rows = work.tokens * work.data_parallel_size * token_share * num_local
        weights_per_expert = (experts.gate_up.out_features + experts.gating.width) * experts.gate_up.in_features
        return Cost(round(nbytes), round(2 * rows * weights_per_expert))


class LatentMoE(MoE):
    """Its routed experts work in a narrower space, between two projections that they share."""

    def __init__(
        self, router: Router, experts: ops.Experts, shard: Shard, shared: MLP, to_latent: Linear, from_latent: Linear
    ) -> None:
        super().__init__(router, experts, shard, shared)
        self.to_latent = to_latent
        self.from_latent = from_latent
        from_latent.bias = shard.on_first_rank(from_latent.bias)

    def run_experts(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, residual: Tensor | None) -> Tensor:
        return self.from_latent(super().run_experts(self.to_latent(x), topk_ids, topk_weights, None), residual)
