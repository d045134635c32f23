"""A mixture's router: each token's experts and their weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher
from lamina.backends.triton.kernels.numerics import INFINITY, sigmoid, softplus
from lamina.utils.numbers import next_power_of_two


@triton.jit
def _scores(logits: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "softmax":
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    elif FUNCTION == "sigmoid":
        scores = sigmoid(logits)
    else:
        tl.static_assert(FUNCTION == "sqrtsoftplus")
        scores = tl.sqrt(softplus(logits))
    return scores


@triton.jit
def _best(keys: tl.tensor, ids: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """The lowest id with the highest key. It is an allowed one even among NaNs, because it becomes an address."""
    keys = tl.where(allowed, tl.where(keys == keys, keys, INFINITY), -INFINITY)
    return tl.min(tl.where(allowed & (keys == tl.max(keys)), ids, 2**30))


@triton.jit
def _in_best_groups(
    keys: tl.tensor, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """For [groups, experts], whether each group is among those whose two best keys add up highest."""
    group_keys = tl.max(keys, 1)
    if GROUP_SIZE > 1:
        members = tl.arange(0, keys.shape[1])[None, :]
        first = tl.min(tl.where(keys == group_keys[:, None], members, GROUP_SIZE), 1)
        group_keys += tl.max(tl.where(members == first[:, None], -INFINITY, keys), 1)
    groups = tl.arange(0, keys.shape[0])
    left = groups < GROUPS
    for _ in range(TOP_GROUPS):
        left &= groups != _best(group_keys, groups, left)
    return ~left


@triton.jit
def route_kernel(
    all_logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    fixed_ids: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    FUNCTION: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program for each token. Its experts are laid out as [groups, experts of a group]."""
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_G)[:, None]
    members = tl.arange(0, BLOCK_E)[None, :]
    experts = groups * GROUP_SIZE + members
    exist = (groups < GROUPS) & (members < GROUP_SIZE)
    logits = tl.load(all_logits + token * GROUPS * GROUP_SIZE + experts, exist, -INFINITY).to(tl.float32)
    scores = _scores(logits, FUNCTION)

    keys = logits  # Scores can saturate, and tie where their logits do not.
    allowed = exist
    if bias is not None:
        keys = scores + tl.load(bias + experts, exist, 0.0)
    elif GROUPS > 1:
        keys = scores
    if GROUPS > 1:
        allowed &= _in_best_groups(tl.where(exist, keys, -INFINITY), GROUPS, GROUP_SIZE, TOP_GROUPS)[:, None]

    choices = tl.arange(0, BLOCK_K)
    ids = tl.full((BLOCK_K,), 0, tl.int32)
    weights = tl.full((BLOCK_K,), 0.0, tl.float32)
    for choice in range(TOP_K):
        if fixed_ids is not None:
            expert = tl.load(fixed_ids + token * TOP_K + choice).to(tl.int32)
        else:
            expert = _best(keys, experts, allowed)
            allowed &= experts != expert
        ids = tl.where(choices == choice, expert, ids)
        weights = tl.where(choices == choice, tl.sum(tl.where(exist & (experts == expert), scores, 0.0)), weights)
    if RENORMALIZE:
        weights /= tl.sum(weights, 0) + 1e-20
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids)
    tl.store(topk_ids + token * TOP_K + choices, ids, choices < TOP_K)
    tl.store(topk_weights + token * TOP_K + choices, weights * SCALE, choices < TOP_K)


@KERNELS.register(ops.route)
def route(
    dispatcher: TritonDispatcher, logits: Tensor, routing: ops.Routing, bias: Tensor | None, fixed_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    group_size = routing.num_experts // groups
    topk_ids = dispatcher.empty(logits, len(logits), routing.top_k, dtype=torch.int32)
    topk_weights = dispatcher.empty(logits, len(logits), routing.top_k, dtype=torch.float32)
    dispatcher.launch(
        route_kernel,
        (len(logits),),
        logits.contiguous(),
        bias,
        routing.expert_scales,
        None if fixed_ids is None else fixed_ids.contiguous(),
        topk_ids,
        topk_weights,
        FUNCTION=routing.scoring_function,
        RENORMALIZE=routing.renormalize,
        SCALE=routing.scale,
        TOP_K=routing.top_k,
        TOP_GROUPS=routing.top_groups,
        GROUPS=groups,
        GROUP_SIZE=group_size,
        BLOCK_G=next_power_of_two(groups),
        BLOCK_E=next_power_of_two(group_size),
        BLOCK_K=next_power_of_two(routing.top_k),
        num_warps=1,  # Its many small reductions then need no barriers.
    )
    return topk_ids, topk_weights
