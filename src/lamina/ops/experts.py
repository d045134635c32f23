"""A mixture of experts: the router's choice, and one grouped op that reads only the experts chosen."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from lamina.ops import native
from lamina.ops.dispatch import Op
from lamina.ops.linear import Gating, describe_product
from lamina.ops.matrix import PANEL, PackedWeight, round_up
from lamina.ops.tape import Tape

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class Routing:
    experts: int
    top_k: int
    score: str = "softmax"
    normalise: bool = True  # The chosen weights add up to `scale`.
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1  # Only the groups whose two best scores add up highest are chosen from.


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, one after another in two tall matrices, each in whole panels."""

    up: PackedWeight
    down: PackedWeight
    gating: Gating
    held: range  # A choice of any other expert adds nothing.
    weigh_input: bool = False  # The routing weight multiplies an expert's input, not its output.


@Op
def route(logits: Tensor, routing: Routing, bias: Tensor | None, forced: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both [tokens, top_k]. `bias` sways the choice; `forced` replaces it."""
    ranks = logits = logits.float()
    scores = SCORES[routing.score](logits)
    if bias is not None or routing.top_groups < routing.groups:
        ranks = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        strong = grouped.topk(min(2, grouped.shape[2])).values.sum(2).topk(routing.top_groups).indices
        ranks = (grouped + torch.full_like(grouped[..., 0], -torch.inf).scatter(1, strong, 0)[..., None]).flatten(1)
    choices = ranks.topk(routing.top_k).indices if forced is None else forced.long()
    weights = scores.gather(1, choices)
    if routing.normalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return choices.int(), weights * routing.scale


@route.kernel
def _(
    tape: Tape, logits: Tensor, routing: Routing, bias: Tensor | None, forced: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    if routing.experts > native.lib.MAX_EXPERTS:
        return None
    native.check(1 <= routing.top_groups <= routing.groups <= routing.experts, "an expert in every group")
    shape = len(logits), routing.top_k
    choices, weights = tape.empty(*shape, dtype=torch.int32), tape.empty(*shape)
    entry = native.lib.Route(
        **vars(routing) | {"score": native.lib.Score[routing.score]},
        logits=tape.address(logits, len(logits), routing.experts),
        tokens=len(logits),
        bias=tape.address(bias, routing.experts),
        forced=tape.address(forced, *shape, dtype=torch.int32),
        choices=choices.data_ptr(),
        weights=weights.data_ptr(),
    )
    tape.add(entry)
    return choices, weights


@Op
def experts(x: Tensor, choices: Tensor, weights: Tensor, bank: Experts, residual: Tensor | None = None) -> Tensor:
    out, hidden = torch.zeros_like(x) if residual is None else residual.clone(), x.shape[1]
    up_rows, down_rows = bank.gating.rows, round_up(hidden, PANEL)
    for expert in choices.unique().tolist():
        if expert in bank.held:
            tokens, slots = torch.where(choices == expert)
            weight, own = weights[tokens, slots, None].to(x.dtype), expert - bank.held.start
            y = x[tokens] * weight if bank.weigh_input else x[tokens]
            y = bank.gating(bank.up.product(y, own * up_rows, (own + 1) * up_rows))
            y = bank.down.product(y, own * down_rows, own * down_rows + hidden)
            out.index_add_(0, tokens, y if bank.weigh_input else y * weight)
    return out


@experts.kernel
def _(
    tape: Tape, x: Tensor, choices: Tensor, weights: Tensor, bank: Experts, residual: Tensor | None = None
) -> Tensor | None:
    if not (bank.up.packed and bank.down.packed):
        return None
    (tokens, hidden), top_k, count = x.shape, choices.shape[1], len(bank.held)
    outputs = count * bank.gating.rows, count * round_up(hidden, PANEL)
    native.check((bank.up.outputs, bank.down.outputs) == outputs, "whole panels for every expert")
    offsets, places = tape.empty(count + 2, dtype=torch.int32), tape.empty(tokens, top_k, dtype=torch.int32)
    rows, middle = tape.empty(tokens * top_k, hidden), tape.empty(tokens * top_k, bank.gating.width)
    up, _up_workspace = describe_product(tape, rows, bank.up, middle, **bank.gating.fields())
    down, _down_workspace = describe_product(tape, middle, bank.down, rows, width=hidden)
    up.groups = down.groups = count
    up.offsets = down.offsets = offsets.data_ptr()
    out = tape.empty(tokens, hidden)
    entry = native.lib.Experts(
        x=tape.address(x, tokens, hidden),
        tokens=tokens,
        top_k=top_k,
        choices=tape.address(choices, tokens, top_k, dtype=torch.int32),
        weights=tape.address(weights, tokens, top_k),
        first=bank.held.start,
        weigh_input=bank.weigh_input,
        up=up,
        down=down,
        sorted=rows.data_ptr(),
        offsets=offsets.data_ptr(),
        places=places.data_ptr(),
        residual=tape.address(residual, tokens, hidden),
        out=out.data_ptr(),
    )
    tape.add(entry)
    return out
