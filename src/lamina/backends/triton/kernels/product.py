"""The inner loop of every product with a weight, and the sizes of its tiles."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.triton.dispatcher import TRITON_DTYPES, TritonDispatcher
from lamina.backends.triton.kernels.dequantize import (
    Matrix,
    amplify,
    by_span,
    load_codes,
    load_scales_and_offsets,
    load_weights,
)
from lamina.backends.triton.kernels.epilogue import Epilogue, apply_gate
from lamina.backends.triton.kernels.layout import Strided, strided
from lamina.backends.triton.kernels.numerics import activate
from lamina.quant import Unquantized
from lamina.utils.numbers import ceil_div, next_power_of_two

VECTOR_BYTES = 16  # the widest load
WARP_SIZE = 32
MAX_SPLITS = 16
MIN_BLOCKS_PER_SPLIT = 2


@dataclass(frozen=True)
class Tiles:
    """A program multiplies `block_m` tokens by `block_n` rows of the weight, `block_k` columns at a time."""

    block_m: int
    block_n: int
    block_k: int
    max_span: int  # columns that take one scale together
    num_warps: int
    num_stages: int
    dtype: torch.dtype  # of the operands

    @property
    def launch_options(self) -> dict[str, Any]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "DTYPE": TRITON_DTYPES[self.dtype],
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }

    def operand(self, x: Tensor) -> Strided:
        """A wider x than the tiles were sized for would not fit in shared memory."""
        return strided(x.to(self.dtype) if x.element_size() > self.dtype.itemsize else x)

    def row_blocks(self, weight: ops.PackedWeight) -> int:
        return ceil_div(weight.out_features, self.block_n)

    def num_splits(self, dispatcher: TritonDispatcher, weight: ops.PackedWeight, token_blocks: int) -> int:
        """Split-K. With few tokens, most matrices have too few blocks of rows to draw the memory's bandwidth."""
        limit = min(MAX_SPLITS, weight.spec.columns // (self.block_k * MIN_BLOCKS_PER_SPLIT))
        return dispatcher.num_splits(token_blocks * self.row_blocks(weight), limit)


def operand_dtype(weight: ops.PackedWeight, activations: torch.dtype) -> torch.dtype:
    if isinstance(weight.scheme, Unquantized) and activations != torch.float32:
        return weight.scheme.dtype
    return activations


def choose_tiles(dispatcher: TritonDispatcher, weight: ops.PackedWeight, tokens: int, is_exact: bool = True) -> Tiles:
    """For so many tokens by each matrix: exactly, or else on average."""
    dtype = operand_dtype(weight, dispatcher.dtype)
    is_plain = isinstance(weight.scheme, Unquantized)
    widest = max(32, next_power_of_two(weight.spec.columns))
    if tokens == 1 and is_exact:
        # A GEMV, without the tensor cores. A thread loads one vector of each of its rows, so x is converted seldom.
        per_vector = VECTOR_BYTES * weight.scheme.codes_per_element // weight.scheme.row_layout(1)["codes"][1].itemsize
        block_k = min(widest, 4 * WARP_SIZE * per_vector)
        num_warps = ceil_div(block_k, WARP_SIZE * per_vector)
        block_n = 8 * max(1, WARP_SIZE * per_vector // block_k)
        return Tiles(1, block_n, block_k, per_vector, num_warps, 1, dtype)
    block_m = min(128, max(16, next_power_of_two(tokens)))
    if dtype == torch.float32:  # No tensor core multiplies it exactly.
        return Tiles(min(32, block_m), 64, 32, 32, 4, 2, dtype)
    if block_m <= 32:
        # With 4 bits, a shorter tile has too few bytes of zero points for them to be prefetched.
        block_n, block_k, num_warps = 64, 128 * weight.scheme.codes_per_element, 4
    else:
        block_n, block_k, num_warps = 128, 64, 8
    block_k = min(block_k, widest)
    stage_bytes = block_k * (2 * block_m + (2 if is_plain else 1) * block_n)
    return Tiles(block_m, block_n, block_k, block_k, num_warps, dispatcher.num_stages(4, stage_bytes), dtype)


@triton.jit
def tile_features(matrix: Matrix, block: tl.tensor, BLOCK_N: tl.constexpr, GATED: tl.constexpr) -> tuple:
    """The rows of one matrix that a program multiplies, and which of them exist. A gate's row is beside its up's."""
    indices = block * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:  # noqa: SIM108
        features = indices // 2 + indices % 2 * (matrix.ROWS // 2)
    else:
        features = indices
    return features, indices < matrix.ROWS


@triton.jit
def _sums_by_span(x: tl.tensor, matrix: Matrix, rows: tl.tensor, block: tl.tensor) -> tl.tensor:
    """[rows, spans] for one token. Scaling a span's sum saves scaling each of its weights."""
    codes = load_codes(matrix, rows, block, x.shape[1]).to(tl.float32)
    sums = tl.sum(by_span(codes * amplify(x, matrix), matrix), 2)
    if matrix.scales is not None:
        scales, offsets = load_scales_and_offsets(matrix, rows, block, x.shape[1])
        sums *= scales
        if matrix.HAS_OFFSETS:
            sums += offsets * tl.sum(by_span(x, matrix), 2)
    return sums


@triton.jit
def multiply(
    x_starts: tl.tensor,
    live: tl.tensor,
    matrix: Matrix,
    index: tl.tensor,
    features: tl.tensor,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """float32 [tokens, features], by the matrix with this index. The grid's third axis splits the columns."""
    BLOCK_M: tl.constexpr = x_starts.shape[0]
    BLOCK_N: tl.constexpr = features.shape[0]
    BLOCKS: tl.constexpr = (matrix.COLUMNS + BLOCK_K - 1) // BLOCK_K
    rows = index.to(tl.int64) * matrix.ROWS + tl.minimum(features, matrix.ROWS - 1)
    split = tl.program_id(2)
    sums = tl.full((BLOCK_N, BLOCK_K // matrix.SPAN if BLOCK_M == 1 else BLOCK_M), 0.0, tl.float32)
    for block in range(split * BLOCKS // SPLITS, (split + 1) * BLOCKS // SPLITS):
        columns = block * BLOCK_K + tl.arange(0, BLOCK_K)
        mask = live[:, None]
        if matrix.COLUMNS % BLOCK_K:
            mask = mask & (columns < matrix.COLUMNS)[None, :]
        x = tl.load(x_starts[:, None] + columns[None, :], mask, 0.0)
        if BLOCK_M == 1:
            sums += _sums_by_span(x.to(tl.float32), matrix, rows, block)
        else:
            weights = load_weights(matrix, rows, block, BLOCK_K)
            # The weights are the left operand. Only that may come from registers on Hopper, and only the right one
            # may be as narrow as a few tokens.
            sums = tl.dot(weights.to(DTYPE), tl.trans(x.to(DTYPE)), sums, input_precision="ieee")
    if BLOCK_M == 1:
        sums = tl.sum(sums, 1)[:, None]
    return tl.trans(sums)


@triton.jit
def activate_tile(y: tl.tensor, epilogue: Epilogue) -> tl.tensor:
    """A gated tile comes out half as wide."""
    if epilogue.GATED:
        gate, up = _split_gate_and_up(y)
        y = apply_gate(gate, up, epilogue)
    else:
        y = activate(y, epilogue.ACTIVATION)
    return y


@triton.jit
def _split_gate_and_up(y: tl.tensor) -> tuple:
    """From the order of `tile_features`."""
    return tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
