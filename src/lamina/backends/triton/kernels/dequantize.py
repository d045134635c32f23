"""Reads a tile of a row-major weight in any scheme. Every product and the embedding go through it."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.reference.weight import RowMajorWeight
from lamina.backends.triton.dispatcher import TritonDispatcher, constants
from lamina.backends.triton.kernels.numerics import decode_fp8
from lamina.quant import Grouped, Unquantized, base
from lamina.quant.fp8 import Fp8
from lamina.quant.grouped import IQ4_VALUES
from lamina.quant.int8 import Int8

SUPER_GROUP_SIZE = tl.constexpr(base.SUPER_GROUP_SIZE)
# Each half of the table as a word, with a byte for each value plus 128.
IQ4_LOW = tl.constexpr(int.from_bytes(bytes(value + 128 for value in IQ4_VALUES[:8]), "little", signed=True))
IQ4_HIGH = tl.constexpr(int.from_bytes(bytes(value + 128 for value in IQ4_VALUES[8:]), "little", signed=True))


class Matrix(NamedTuple):
    """A `QuantizedTensor`, as a stack of matrices with `ROWS` rows each."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    mins: Tensor | None
    super_scales: Tensor | None
    super_mins: Tensor | None
    global_scales: Tensor | None
    CODE: tl.constexpr  # "float", "fp8", "signed", "unsigned", "fp4" or "iq4"
    PER_ELEMENT: tl.constexpr  # codes in an element of `codes`
    FIXED_ZERO: tl.constexpr
    SCALE_FORMAT: tl.constexpr
    GROUP_SIZE: tl.constexpr
    SPAN: tl.constexpr  # So many adjacent columns of a tile have the same scale.
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr
    ROW_STRIDE: tl.constexpr  # of `codes`


def can_read(weight: ops.PackedWeight) -> bool:
    return isinstance(weight.scheme, Unquantized | Grouped | Fp8 | Int8)


def describe_matrix(dispatcher: TritonDispatcher, weight: ops.PackedWeight, block_k: int) -> Matrix:
    assert isinstance(weight, RowMajorWeight)
    tensor = weight.tensor
    scheme = weight.scheme
    codes = tensor.codes
    scales = tensor.scales
    code = "float" if isinstance(scheme, Unquantized) else "signed"
    fixed_zero = 0
    scale_format = "float32"
    if isinstance(scheme, Fp8):
        code = "fp8"
        codes = dispatcher.fp8_codes(codes)
    elif isinstance(scheme, Grouped):
        code = "unsigned" if scheme.is_integer else scheme.code
        fixed_zero = scheme.fixed_zero
        scale_format = scheme.scale_format
    return Matrix(
        codes,
        scales,
        tensor.zeros,
        tensor.mins,
        tensor.super_scales,
        tensor.super_mins,
        tensor.global_scales,
        **constants(
            CODE=code,
            PER_ELEMENT=scheme.codes_per_element,
            FIXED_ZERO=fixed_zero,
            SCALE_FORMAT=scale_format,
            GROUP_SIZE=scheme.group_size or tensor.columns,
            SPAN=math.gcd(scheme.group_size or block_k, block_k),
            ROWS=weight.out_features,
            COLUMNS=tensor.columns,
            ROW_STRIDE=codes.stride(0),
        ),
    )


@triton.jit
def _load_tile(
    data: tl.tensor, rows: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr, COUNT: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """`WHOLE` promises that all the columns are below `COUNT`."""
    pointers = data + rows[:, None] * STRIDE + columns[None, :]
    if WHOLE:  # noqa: SIM108
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, (columns < COUNT)[None, :], 0.0)
    return tile


@triton.jit
def _load_by_group(
    data: tl.tensor, matrix: Matrix, rows: tl.tensor, block: tl.tensor, SIZE: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """[rows, spans], from a component that has a value for each `SIZE` columns."""
    SPANS: tl.constexpr = BLOCK_K // matrix.SPAN
    COUNT: tl.constexpr = (matrix.COLUMNS + SIZE - 1) // SIZE
    groups = block * SPANS + tl.arange(0, SPANS)
    if SIZE != matrix.SPAN:
        groups = groups * matrix.SPAN // SIZE
    return _load_tile(data, rows, groups, COUNT, COUNT, matrix.COLUMNS % BLOCK_K == 0)


@triton.jit
def _load_scales(
    data: tl.tensor, super_data: tl.tensor, matrix: Matrix, rows: tl.tensor, block: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The scales or the mins, in float32."""
    stored = _load_by_group(data, matrix, rows, block, matrix.GROUP_SIZE, BLOCK_K)
    if matrix.SCALE_FORMAT == "e4m3":
        scales = decode_fp8(stored)
    elif matrix.SCALE_FORMAT == "e8m0":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    if super_data is not None:
        scales *= _load_by_group(super_data, matrix, rows, block, SUPER_GROUP_SIZE, BLOCK_K).to(tl.float32)
    return scales


@triton.jit
def _decode(codes: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """To float32, by putting codes into a float's bits, which is cheaper than converting. The caller corrects it."""
    if CODE == "fp8":
        values = decode_fp8(codes)
    elif CODE == "fp4":
        # The sign goes to bit 15 and the rest to bits 9 to 11, which makes a float16 of 2^-14 the value.
        bits = codes.to(tl.uint16)
        values = (((bits << 12) | (bits << 9)) & 0x8E00).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        if CODE == "iq4":
            words = tl.where(codes < 8, IQ4_LOW, IQ4_HIGH)
            codes = (words >> ((codes & 7) * 8).to(tl.int64)).to(tl.uint8)
        elif CODE == "signed":
            codes = codes.to(tl.uint8, bitcast=True) ^ 128
        values = ((codes.to(tl.int32) << 15) | 0x43800000).to(tl.float32, bitcast=True)  # 256 + code
    return values


@triton.jit
def load_weights(matrix: Matrix, rows: tl.tensor, block: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK_K]: the values in that block of columns. They are finite, but not zero, beyond the last column."""
    PER_ELEMENT: tl.constexpr = matrix.PER_ELEMENT
    ELEMENTS: tl.constexpr = (matrix.COLUMNS + PER_ELEMENT - 1) // PER_ELEMENT
    elements = block * (BLOCK_K // PER_ELEMENT) + tl.arange(0, BLOCK_K // PER_ELEMENT)
    values = _load_tile(matrix.codes, rows, elements, matrix.ROW_STRIDE, ELEMENTS, matrix.COLUMNS % BLOCK_K == 0)
    if matrix.CODE != "float":
        if PER_ELEMENT == 2:
            values = tl.join(_decode(values & 15, matrix.CODE), _decode(values >> 4, matrix.CODE))
        else:
            values = _decode(values, matrix.CODE)
        values = tl.reshape(values, (rows.shape[0], BLOCK_K // matrix.SPAN, matrix.SPAN))
        scales = _load_scales(matrix.scales, matrix.super_scales, matrix, rows, block, BLOCK_K)
        if matrix.global_scales is not None:
            scales *= tl.load(matrix.global_scales + rows)[:, None]
        if matrix.CODE == "fp8":
            values *= scales[:, :, None]
        elif matrix.CODE == "fp4":
            values *= (scales * 16384)[:, :, None]
        else:
            # One multiply-add for each weight: all that is subtracted from the codes goes into a group's offset.
            zeros = 256.0 + (matrix.FIXED_ZERO if matrix.CODE == "unsigned" else 128)
            if matrix.zeros is not None:
                zeros += _load_by_group(matrix.zeros, matrix, rows, block, matrix.GROUP_SIZE, BLOCK_K).to(tl.float32)
            offsets = -zeros * scales
            if matrix.mins is not None:
                offsets += _load_scales(matrix.mins, matrix.super_mins, matrix, rows, block, BLOCK_K)
            values = values * scales[:, :, None] + offsets[:, :, None]
        values = tl.reshape(values, (rows.shape[0], BLOCK_K))
    return values
