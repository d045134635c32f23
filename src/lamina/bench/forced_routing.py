"""Replaces a router's choice of experts with one from a formula, or from a recorded run."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lamina.bench.routing_record import RoutingRecord
from lamina.errors import UsageError
from lamina.layers.moe import Router
from lamina.ops import ForwardBatch, Routing
from lamina.utils.numbers import ceil_div


class ForcedRouter(Router):
    """It still computes its scores, so it costs what the router that it replaces does."""

    def __init__(self, router: Router, topk_ids: Tensor) -> None:
        super().__init__(router.gate, router.routing, router.bias)
        self.topk_ids = topk_ids  # int32 [tokens, top_k]. A graph holds its address, so change it in place.

    def fixed_ids(self, batch: ForwardBatch) -> Tensor:
        return self.topk_ids


@dataclass(frozen=True)
class Replay:
    record: RoutingRecord
    iterations: slice

    def steps(self, layer: int, num_tokens: int, routing: Routing) -> list[Tensor]:
        """The layer's recorded choices for so many tokens. If iterations were named, all of them must fit."""
        recorded = self.record.steps.get(layer, [])[self.iterations]
        steps = [topk_ids for topk_ids in recorded if topk_ids.shape == (num_tokens, routing.top_k)]
        if not steps or (self.iterations != slice(None) and len(steps) < len(recorded)):
            found = ", ".join(sorted({"{} x {}".format(*topk_ids.shape) for topk_ids in recorded})) or "none"
            raise UsageError(
                f"layer {layer} needs steps of {num_tokens} tokens x {routing.top_k} experts, "
                f"and the record has {found}; match the batch size and the query length, or choose other iterations"
            )
        if self.record.experts != routing.num_experts:
            raise UsageError(
                f"the record is of {self.record.experts} experts, and this model has {routing.num_experts}"
            )
        return steps


def balanced_choices(
    method: str,
    ratio: float | None,
    tokens: int,
    experts: int,
    top_k: int,
    ranks: int = 1,
    data_parallel_rank: int = 0,
    data_parallel_size: int = 1,
) -> Tensor:
    """int32 [tokens, top_k] for one data-parallel rank, by the formulas of TensorRT-LLM's balance methods."""
    experts_per_rank = experts // ranks
    if method == "ImbalancedRanks" and top_k > experts_per_rank:
        raise UsageError(
            f"ImbalancedRanks needs {top_k} experts on a rank, which has {experts_per_rank}; use ImbalancedExperts"
        )

    def number_choices(count: int) -> Tensor:
        """[count, top_k]: consecutive numbers, which go on from those of the data-parallel ranks before."""
        return (data_parallel_rank * count * top_k + torch.arange(count * top_k)).view(count, top_k)

    def deal_to_ranks(numbers: Tensor, experts_used: int) -> Tensor:
        """Round-robin over the ranks, and over the first so many experts of each."""
        return numbers % ranks * experts_per_rank + numbers // ranks % experts_used

    if method == "Balanced":
        num_balanced = tokens
    elif ratio:
        to_hit_every_expert = min(tokens, ceil_div(experts, data_parallel_size * top_k))
        num_balanced = to_hit_every_expert + round((tokens - to_hit_every_expert) * ratio)
    else:
        num_balanced = 0
    balanced = deal_to_ranks(number_choices(num_balanced), experts_per_rank)
    rest = number_choices(tokens - num_balanced)
    if method == "ImbalancedRanks":  # noqa: SIM108
        imbalanced = rest % experts_per_rank  # All go to rank 0.
    else:
        imbalanced = deal_to_ranks(rest, ceil_div(top_k, ranks))
    return torch.cat([balanced, imbalanced]).sort(1).values.int()
