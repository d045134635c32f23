"""Products with one weight, and the embedding. Quantized weights are dequantized in registers, a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.cuda.fp8 import Fp8Weight
from lamina.backends.triton.dispatcher import KERNELS, TritonDispatcher
from lamina.backends.triton.kernels.dequantize import Matrix, describe_matrix, load_weights
from lamina.backends.triton.kernels.epilogue import (
    Epilogue,
    describe_epilogue,
    describe_sums,
    run_epilogue,
    store_result,
)
from lamina.backends.triton.kernels.layout import MIN_AMAX, Strided, row_starts, strided
from lamina.backends.triton.kernels.numerics import FP8_MAX, clamp
from lamina.backends.triton.kernels.product import (
    activate_tile,
    choose_tiles,
    multiply,
    operand_dtype,
    tile_features,
)
from lamina.quant import Unquantized
from lamina.quant.fp8 import FP8
from lamina.utils.numbers import ceil_div, next_power_of_two

# Beyond so many tokens, cuBLAS takes the products that it can do. Up to there the weight's bytes set the time, and
# one launch does the epilogue too. `benchmarks/gpu.py matmuls` times both sides.
CUBLAS_TOKENS = 16
CUBLAS_FP8_TOKENS = 32
ROW_BLOCK = 4096


@triton.jit(do_not_specialize=["num_tokens"])
def linear_kernel(
    x: Strided,
    matrix: Matrix,
    epilogue: Epilogue,
    partial_sums: tl.tensor,
    num_tokens: tl.tensor,
    MATRICES: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Grid: blocks of tokens by matrices, blocks of rows, splits. Programs that share weights run side by side."""
    index = tl.program_id(0) % MATRICES
    tokens = tl.program_id(0) // MATRICES * BLOCK_M + tl.arange(0, BLOCK_M)
    live = tokens < num_tokens
    features, exist = tile_features(matrix, tl.program_id(1), BLOCK_N, epilogue.GATED)
    y = multiply(row_starts(x, tokens, index), live, matrix, index, features, BLOCK_K, DTYPE, SPLITS)

    out_rows = (tokens.to(tl.int64) * MATRICES + index)[:, None]
    if SPLITS > 1:
        offsets = (out_rows * SPLITS + tl.program_id(2)) * matrix.ROWS + features[None, :]
        tl.store(partial_sums + offsets, y, live[:, None] & exist[None, :])
    else:
        if epilogue.bias is not None:
            y += tl.load(epilogue.bias + features, exist, 0.0)[None, :]
        y = activate_tile(y, epilogue)
        columns = (tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
        store_result(epilogue, y, out_rows * epilogue.WIDTH + columns, live[:, None] & (columns < epilogue.WIDTH))


@triton.jit
def quantize_tokens_kernel(
    x: Strided,
    codes: tl.tensor,
    scales: tl.tensor,
    static_scale: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """To fp8, with a scale for each token."""
    token = tl.program_id(0).to(tl.int64)
    row = row_starts(x, token, 0)
    columns = tl.arange(0, BLOCK)
    if static_scale is None:
        amax = tl.full((BLOCK,), MIN_AMAX, tl.float32)
        for start in range(0, WIDTH, BLOCK):
            amax = tl.maximum(amax, tl.abs(tl.load(row + start + columns, start + columns < WIDTH, 0.0).to(tl.float32)))
        scale = tl.max(amax, 0) / FP8_MAX
    else:
        scale = static_scale
    tl.store(scales + token, scale)
    for start in range(0, PADDED_WIDTH, BLOCK):
        values = tl.load(row + start + columns, start + columns < WIDTH, 0.0).to(tl.float32)
        values = clamp(values / scale, -FP8_MAX, FP8_MAX).to(tl.float8e4nv)
        tl.store(codes + token * PADDED_WIDTH + start + columns, values, start + columns < PADDED_WIDTH)


@triton.jit
def embedding_kernel(
    ids: tl.tensor, table: Matrix, epilogue: Epilogue, SCALE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    rows = tl.load(ids + token + tl.arange(0, 1)).to(tl.int64)
    y = load_weights(table, rows, tl.program_id(1), BLOCK).to(tl.float32) * SCALE
    columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    store_result(epilogue, y, token * table.COLUMNS + columns, columns < table.COLUMNS)


def multiplies_in_fp8(weight: ops.PackedWeight, tokens: int) -> bool:
    """Otherwise an fp8 weight is widened like any other, and the activations are not rounded."""
    is_one_matrix = weight.spec.num_matrices == 1 and not weight.spec.gives_logits
    return isinstance(weight, Fp8Weight) and is_one_matrix and tokens > CUBLAS_FP8_TOKENS


def in_stored_order(x: Tensor, weight: ops.PackedWeight, matrices: Tensor | slice = slice(None)) -> Tensor:
    """For a weight whose columns are stored in another order. `matrices` picks the one for each row of x."""
    if weight.input_places is None:
        return x
    places = weight.input_places[matrices].expand(x.shape)
    return x.new_zeros(*x.shape[:-1], weight.spec.columns).scatter_(-1, places, x)


@KERNELS.register(ops.matmul)
@KERNELS.register(ops.linear)
def linear(
    dispatcher: TritonDispatcher,
    x: Tensor,
    weight: ops.PackedWeight,
    bias: Tensor | None = None,
    activation: str | ops.Gating = "identity",
    residual: Tensor | None = None,
) -> Tensor:
    x = in_stored_order(x, weight)
    tokens = len(x)
    width = activation.width if isinstance(activation, ops.Gating) else weight.out_features
    gives_logits = weight.spec.gives_logits
    out = dispatcher.empty(x, tokens, width, dtype=torch.float32 if gives_logits else dispatcher.result_dtype(residual))
    epilogue = describe_epilogue(out, bias, activation, residual)
    if multiplies_in_fp8(weight, tokens):
        assert isinstance(weight, Fp8Weight)
        return _fp8_product(dispatcher, x, weight, epilogue)
    dtype = operand_dtype(weight, dispatcher.dtype)
    would_round_logits = gives_logits and dtype != torch.float32  # cuBLAS gives the dtype of its operands.
    if tokens > CUBLAS_TOKENS and weight.scheme == Unquantized(dtype=dtype) and not would_round_logits:
        x = x.to(dtype)
        transposed = weight.dequantize(dtype=dtype).T
        if bias is None and activation == "identity" and residual is None and dtype == out.dtype:
            return torch.mm(x, transposed, out=out)
        return run_epilogue(dispatcher, describe_sums(x @ transposed), epilogue)
    return triton_product(dispatcher, x, weight, epilogue)


@KERNELS.register(ops.gated_linear)
def gated_linear(
    dispatcher: TritonDispatcher, x: Tensor, weight: ops.PackedWeight, bias: Tensor | None, gating: ops.Gating
) -> Tensor:
    return linear(dispatcher, x, weight, bias, gating)


@KERNELS.register(ops.grouped_linear)
def grouped_linear(dispatcher: TritonDispatcher, x: Tensor, weight: ops.PackedWeight) -> Tensor:
    out = dispatcher.empty(x, *x.shape[:2], weight.out_features)
    return triton_product(dispatcher, in_stored_order(x, weight), weight, describe_epilogue(out))


@KERNELS.register(ops.embedding)
def embedding(
    dispatcher: TritonDispatcher,
    ids: Tensor,
    table: ops.PackedWeight,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> Tensor:
    if table.input_places is not None:
        return NotImplemented
    width = table.in_features
    block = min(1024, max(32, next_power_of_two(width)))
    out = dispatcher.empty(ids, len(ids), width, dtype=torch.float32)  # It starts the residual stream.
    dispatcher.launch(
        embedding_kernel,
        (len(ids), ceil_div(width, block)),
        ids.contiguous(),
        describe_matrix(dispatcher, table, block),
        describe_epilogue(out, residual=residual),
        SCALE=scale,
        BLOCK=block,
    )
    return out


def triton_product(dispatcher: TritonDispatcher, x: Tensor, weight: ops.PackedWeight, epilogue: Epilogue) -> Tensor:
    tokens = len(x)
    matrices = weight.spec.num_matrices
    tiles = choose_tiles(dispatcher, weight, tokens)
    token_blocks = ceil_div(tokens, tiles.block_m) * matrices
    splits = tiles.num_splits(dispatcher, weight, token_blocks)
    partial_sums = None
    if splits > 1:
        partial_sums = dispatcher.empty(x, tokens * matrices, splits, weight.out_features, dtype=torch.float32)
    dispatcher.launch(
        linear_kernel,
        (token_blocks, tiles.row_blocks(weight), splits),
        tiles.operand(x),
        describe_matrix(dispatcher, weight, tiles.max_span),
        epilogue,
        partial_sums,
        tokens,
        MATRICES=matrices,
        SPLITS=splits,
        **tiles.launch_options,
    )
    if partial_sums is None:
        return epilogue.out
    return run_epilogue(dispatcher, describe_sums(partial_sums), epilogue)


def _fp8_product(dispatcher: TritonDispatcher, x: Tensor, weight: Fp8Weight, epilogue: Epilogue) -> Tensor:
    """The scales come in the epilogue, because cuBLAS applies them by row on only some GPUs."""
    padded = weight.padded
    codes = dispatcher.empty(x, len(x), padded.columns, dtype=FP8)
    token_scales = dispatcher.empty(x, len(x), dtype=torch.float32)
    dispatcher.launch(
        quantize_tokens_kernel,
        (len(x),),
        strided(x),
        codes,
        token_scales,
        weight.input_scale,
        WIDTH=weight.in_features,
        PADDED_WIDTH=padded.columns,
        BLOCK=min(ROW_BLOCK, next_power_of_two(padded.columns)),
        num_warps=8,
    )
    # Sums of unscaled codes are beyond the range of float16.
    sums = weight.multiply_codes(codes, torch.bfloat16 if dispatcher.dtype == torch.bfloat16 else torch.float32)
    return run_epilogue(dispatcher, describe_sums(sums, token_scales, padded.scales), epilogue)
