"""A mixture of experts (MoE): the router's top-k, and one fused op that reads only the experts chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lamina.ops.op import Op
from lamina.ops.pointwise import Gating, activate, gated_activation
from lamina.ops.weight import PackedWeight

SCORING_FUNCTIONS = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class Routing:
    num_experts: int
    top_k: int
    scoring_function: str = "softmax"
    renormalize: bool = True  # The chosen weights add up to `scale`.
    scale: float = 1.0
    # DeepSeek's group-limited routing chooses only within the `top_groups` whose two best scores add up highest.
    num_groups: int = 1
    top_groups: int = 1
    expert_scales: Tensor | None = None  # [experts]: they multiply the weights last of all


@dataclass(frozen=True)
class Experts:
    """MLPs, stacked in two weights. Where `gate_up` is not gated, it is an up projection with an activation."""

    gate_up: PackedWeight
    down: PackedWeight
    gating: Gating
    local: range  # The experts that this rank holds. A choice of any other adds nothing.
    weights_on_input: bool = False  # The routing weight multiplies an expert's input, not its output.
    gate_up_bias: Tensor | None = None  # [local experts, outputs]
    down_bias: Tensor | None = None

    def activate(self, x: Tensor) -> Tensor:
        return gated_activation(x, self.gating) if self.gate_up.spec.gated else activate(x, self.gating.activation)

    def mlp(
        self, x: Tensor, weights: Tensor, matrices: Tensor | int, matmul: Callable[[Tensor, PackedWeight], Tensor]
    ) -> Tensor:
        """The weighted outputs for rows x, each of which `matmul` multiplies by its own one of the `matrices`."""

        def linear(rows: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
            y = matmul(rows, weight)
            return y if bias is None else y + bias[matrices]

        if self.weights_on_input:
            x = x * weights
        x = self.activate(linear(x, self.gate_up, self.gate_up_bias))
        y = linear(x, self.down, self.down_bias)
        return y if self.weights_on_input else y * weights


@Op
def route(logits: Tensor, routing: Routing, bias: Tensor | None, fixed_ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both [tokens, top_k].

    `bias` affects the choice but not the weights. `fixed_ids` replaces the choice.
    """
    logits = logits.float()
    scores = SCORING_FUNCTIONS[routing.scoring_function](logits)
    topk_ids = _choose_experts(logits, scores, routing, bias) if fixed_ids is None else fixed_ids.long()
    topk_weights = scores.gather(1, topk_ids)
    if routing.renormalize:
        topk_weights = topk_weights / (topk_weights.sum(1, keepdim=True) + 1e-20)
    if routing.expert_scales is not None:
        topk_weights = topk_weights * routing.expert_scales[topk_ids]
    return topk_ids.int(), topk_weights * routing.scale


def _choose_experts(logits: Tensor, scores: Tensor, routing: Routing, bias: Tensor | None) -> Tensor:
    limits_groups = routing.top_groups < routing.num_groups
    if bias is None and not limits_groups:
        return logits.topk(routing.top_k).indices  # Scores can saturate, and tie where their logits do not.
    if bias is not None:
        scores = scores + bias
    if limits_groups:
        grouped = scores.unflatten(1, (routing.num_groups, -1))
        group_scores = grouped.topk(min(2, grouped.shape[2])).values.sum(2)
        best_groups = group_scores.topk(routing.top_groups).indices
        mask = torch.full_like(group_scores, -torch.inf).scatter(1, best_groups, 0)
        scores = (grouped + mask[..., None]).flatten(1)
    return scores.topk(routing.top_k).indices


@Op
def experts(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, moe: Experts, residual: Tensor | None = None) -> Tensor:
    """The weighted sum of each token's experts, [tokens, hidden]."""
    out = torch.zeros_like(x) if residual is None else residual.clone()
    for expert in topk_ids.unique().tolist():
        if expert in moe.local:
            tokens, choices = torch.where(topk_ids == expert)
            weights = topk_weights[tokens, choices, None].to(x.dtype)
            matrix = expert - moe.local.start
            out.index_add_(0, tokens, moe.mlp(x[tokens], weights, matrix, partial(_matmul_by, matrix)))
    return out


def _matmul_by(matrix: int, x: Tensor, weight: PackedWeight) -> Tensor:
    return weight.matmul(x, matrix)
