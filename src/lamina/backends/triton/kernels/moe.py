"""A mixture's experts. The host never learns the routing, and no sum uses atomics, so runs repeat exactly.

A choice is one of a token's `top_k` experts. The choices are sorted by expert, one grouped kernel multiplies them by
each of the two stacked weights, and a last kernel adds up each token's.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher, constants
from lamina.backends.triton.kernels.dequantize import Matrix, describe_matrix
from lamina.backends.triton.kernels.epilogue import Epilogue, describe_epilogue, store_result
from lamina.backends.triton.kernels.layout import Strided, row_starts
from lamina.backends.triton.kernels.linear import in_stored_order
from lamina.backends.triton.kernels.product import Tiles, activate_tile, choose_tiles, multiply, tile_features
from lamina.utils.numbers import ceil_div, next_power_of_two

SORT_BLOCK = tl.constexpr(1024)
SUM_BLOCK = 1024


class Sorted(NamedTuple):
    choices: tl.tensor  # token * top_k + rank, in order of their experts
    starts: tl.tensor  # [local experts], into `choices`
    counts: tl.tensor
    EXPERTS: tl.constexpr
    BLOCK_E: tl.constexpr


@triton.jit(do_not_specialize=["num_choices"])
def sort_kernel(topk_ids: tl.tensor, by_expert: Sorted, num_choices: tl.tensor, FIRST_LOCAL: tl.constexpr) -> None:
    """A counting sort, with a program for each of this rank's experts."""
    local = tl.program_id(0)
    expert = FIRST_LOCAL + local
    start = 0
    for first in range(0, num_choices, SORT_BLOCK):
        choices = first + tl.arange(0, SORT_BLOCK)
        start += tl.sum((tl.load(topk_ids + choices, choices < num_choices, expert) < expert).to(tl.int32), 0)
    end = start
    for first in range(0, num_choices, SORT_BLOCK):
        choices = first + tl.arange(0, SORT_BLOCK)
        is_own = (tl.load(topk_ids + choices, choices < num_choices, -1) == expert).to(tl.int32)
        tl.store(by_expert.choices + end + tl.cumsum(is_own, 0) - 1, choices, is_own != 0)
        end += tl.sum(is_own, 0)
    tl.store(by_expert.starts + local, start)
    tl.store(by_expert.counts + local, end - start)


@triton.jit
def experts_kernel(
    x: Strided,
    input_weights: tl.tensor,
    by_expert: Sorted,
    matrix: Matrix,
    epilogue: Epilogue,
    CHOICES_PER_ROW: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Grid: as many blocks of choices as any routing could need by blocks of rows, 1, splits.

    The result is [choices, SPLITS, width].
    """
    ROW_BLOCKS: tl.constexpr = (matrix.ROWS + BLOCK_N - 1) // BLOCK_N
    block = tl.program_id(0) // ROW_BLOCKS
    row_block = tl.program_id(0) % ROW_BLOCKS
    experts = tl.arange(0, by_expert.BLOCK_E)
    blocks = (tl.load(by_expert.counts + experts, experts < by_expert.EXPERTS, 0) + BLOCK_M - 1) // BLOCK_M
    is_before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert < by_expert.EXPERTS:
        ranks = (block - tl.sum(tl.where(is_before, blocks, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = ranks < tl.load(by_expert.counts + expert)
        choices = tl.load(by_expert.choices + tl.load(by_expert.starts + expert) + ranks, live, 0)
        features, exist = tile_features(matrix, row_block, BLOCK_N, epilogue.GATED)
        x_starts = row_starts(x, choices // CHOICES_PER_ROW, 0)
        y = multiply(x_starts, live, matrix, expert, features, BLOCK_K, DTYPE, SPLITS)
        if input_weights is not None:
            y *= tl.load(input_weights + choices)[:, None]
        if epilogue.bias is not None:  # It goes into the first split.
            y += tl.load(epilogue.bias + expert * matrix.ROWS + features, exist & (tl.program_id(2) == 0), 0.0)[None, :]
        y = activate_tile(y, epilogue)
        columns = (row_block * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
        out_rows = (choices.to(tl.int64) * SPLITS + tl.program_id(2))[:, None]
        store_result(epilogue, y, out_rows * epilogue.WIDTH + columns, live[:, None] & (columns < epilogue.WIDTH))


@triton.jit
def combine_kernel(
    outputs: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    epilogue: Epilogue,
    FIRST_LOCAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exist = columns < epilogue.WIDTH
    y = tl.full((BLOCK,), 0.0, tl.float32)
    for part in tl.static_range(TOP_K * SPLITS):
        choice = token * TOP_K + part // SPLITS
        local = tl.load(topk_ids + choice) - FIRST_LOCAL
        is_here = (local >= 0) & (local < EXPERTS)
        offsets = (token * TOP_K * SPLITS + part) * epilogue.WIDTH + columns
        output = tl.load(outputs + offsets, exist & is_here, 0.0).to(tl.float32)
        if topk_weights is not None:
            output *= tl.load(topk_weights + choice)
        y += output
    store_result(epilogue, y, token * epilogue.WIDTH + columns, exist)


@KERNELS.register(ops.experts)
def experts(
    dispatcher: TritonDispatcher,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    moe: ops.Experts,
    residual: Tensor | None = None,
) -> Tensor:
    num_tokens, top_k = topk_ids.shape
    num_choices = num_tokens * top_k
    num_local = len(moe.local)
    hidden_size = moe.down.out_features
    topk_ids = topk_ids.contiguous()
    topk_weights = topk_weights.contiguous()
    by_expert = Sorted(
        *(dispatcher.empty(x, size, dtype=torch.int32) for size in (num_choices, num_local, num_local)),
        **constants(EXPERTS=num_local, BLOCK_E=next_power_of_two(num_local)),
    )
    dispatcher.launch(sort_kernel, (num_local,), topk_ids, by_expert, num_choices, FIRST_LOCAL=moe.local.start)

    def tiles_and_blocks(weight: ops.PackedWeight) -> tuple[Tiles, int]:
        per_expert = min(num_tokens, ceil_div(num_choices, num_local))
        tiles = choose_tiles(dispatcher, weight, per_expert, is_exact=num_tokens == 1)
        return tiles, min(num_choices, num_choices // tiles.block_m + num_local)

    def run(rows: Tensor, weight: ops.PackedWeight, epilogue: Epilogue, weights: Tensor | None, splits: int) -> None:
        tiles, blocks = tiles_and_blocks(weight)
        if weight.input_places is not None:  # Each expert has an order of its own.
            matrices = (topk_ids.flatten() - moe.local.start).clamp(0, num_local - 1)
            rows = in_stored_order(rows.repeat_interleave(num_choices // len(rows), 0), weight, matrices)
        dispatcher.launch(
            experts_kernel,
            (blocks * tiles.row_blocks(weight), 1, splits),
            tiles.operand(rows),
            weights,
            by_expert,
            describe_matrix(dispatcher, weight, tiles.max_span),
            epilogue,
            CHOICES_PER_ROW=num_choices // len(rows),
            SPLITS=splits,
            **tiles.launch_options,
        )

    gated = dispatcher.empty(x, num_choices, moe.gating.width)
    activation = moe.gating if moe.gate_up.spec.gated else moe.gating.activation
    epilogue = describe_epilogue(gated, moe.gate_up_bias, activation)
    run(x, moe.gate_up, epilogue, topk_weights if moe.weights_on_input else None, 1)
    tiles, blocks = tiles_and_blocks(moe.down)
    splits = tiles.num_splits(dispatcher, moe.down, blocks)
    outputs = dispatcher.empty(x, num_choices, splits, hidden_size, dtype=torch.float32 if splits > 1 else None)
    run(gated, moe.down, describe_epilogue(outputs, moe.down_bias), None, splits)

    out = dispatcher.empty(x, num_tokens, hidden_size, dtype=dispatcher.result_dtype(residual))
    block = min(SUM_BLOCK, next_power_of_two(hidden_size))
    dispatcher.launch(
        combine_kernel,
        (num_tokens, ceil_div(hidden_size, block)),
        outputs,
        topk_ids,
        None if moe.weights_on_input else topk_weights,
        describe_epilogue(out, residual=residual),
        FIRST_LOCAL=moe.local.start,
        EXPERTS=num_local,
        TOP_K=top_k,
        SPLITS=splits,
        BLOCK=block,
    )
    return out
