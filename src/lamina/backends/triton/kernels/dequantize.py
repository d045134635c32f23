"""Reads a tile of a row-major weight in any scheme. Every product and the embedding go through it.

At 4 bits, memory delivers a weight about every six instructions that a GPU can issue, and converting an integer takes
the time of eight. So a code's bits are only masked, and read as a float32: a subnormal one, which is exact but tiny. No
float32 is large enough to make up for that alone. The scale takes a part of the factor, and the rest, the gain, goes
to the codes or, where there are fewer of those, to the inputs.
"""

import math
import struct
from typing import NamedTuple

import triton
import triton.language as tl

from lamina import ops
from lamina.backends.reference.weight import RowMajorWeight
from lamina.backends.triton.dispatcher import TritonDispatcher, constants
from lamina.backends.triton.kernels.numerics import decode_fp8, move_minifloat
from lamina.quant import Grouped, Scheme, Unquantized, base
from lamina.quant.fp8 import Fp8
from lamina.quant.grouped import IQ4_VALUES
from lamina.quant.int8 import Int8

SUPER_GROUP_SIZE = tl.constexpr(base.SUPER_GROUP_SIZE)
SHORTFALLS = {"integer": 149, "fp4": 126, "fp8 bytes": 120}  # A code read as a float32 is 2 to this too small.
SCALE_GAIN = tl.constexpr(2.0**64)
# Each half of the table as a word, with a byte for each value.
IQ4_LOW = tl.constexpr(int.from_bytes(struct.pack("8b", *IQ4_VALUES[:8]), "little", signed=True))
IQ4_HIGH = tl.constexpr(int.from_bytes(struct.pack("8b", *IQ4_VALUES[8:]), "little", signed=True))


class Matrix(NamedTuple):
    """A `QuantizedTensor`, as a stack of matrices with `ROWS` rows each."""

    codes: tl.tensor
    scales: tl.tensor | None
    zeros: tl.tensor | None
    mins: tl.tensor | None
    super_scales: tl.tensor | None
    super_mins: tl.tensor | None
    global_scales: tl.tensor | None
    CODE: tl.constexpr  # "float", "integer", "fp8 bytes", "fp4" or "iq4"
    GAIN: tl.constexpr
    PER_ELEMENT: tl.constexpr  # codes in an element of `codes`
    FIXED_ZERO: tl.constexpr
    HAS_OFFSETS: tl.constexpr
    SCALE_FORMAT: tl.constexpr
    GROUP_SIZE: tl.constexpr
    SPAN: tl.constexpr  # So many adjacent columns of a tile have the same scale.
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr
    ROW_STRIDE: tl.constexpr  # of `codes`


def can_read(scheme: Scheme) -> bool:
    return isinstance(scheme, Unquantized | Grouped | Fp8 | Int8)


def describe_matrix(dispatcher: TritonDispatcher, weight: ops.PackedWeight, max_span: int) -> Matrix:
    """`max_span` divides the columns of a tile."""
    assert isinstance(weight, RowMajorWeight)
    tensor = weight.tensor
    scheme = weight.scheme
    codes = tensor.codes
    code = "float"
    fixed_zero = 0
    scale_format = "float32"
    if isinstance(scheme, Int8):
        code = "integer"
        fixed_zero = 128  # once its sign bit is flipped
    elif isinstance(scheme, Fp8):
        code = "float" if dispatcher.gpu.has_fp8 else "fp8 bytes"
        codes = dispatcher.fp8_codes(codes)
    elif isinstance(scheme, Grouped):
        code = "integer" if scheme.is_integer else scheme.code
        fixed_zero = scheme.fixed_zero
        scale_format = scheme.scale_format
    return Matrix(
        codes,
        tensor.scales,
        tensor.zeros,
        tensor.mins,
        tensor.super_scales,
        tensor.super_mins,
        tensor.global_scales,
        **constants(
            CODE=code,
            GAIN=2.0 ** SHORTFALLS[code] / SCALE_GAIN.value if code in SHORTFALLS else 1,
            PER_ELEMENT=scheme.codes_per_element,
            FIXED_ZERO=fixed_zero,
            HAS_OFFSETS=code == "integer",
            SCALE_FORMAT=scale_format,
            GROUP_SIZE=scheme.group_size or tensor.columns,
            SPAN=math.gcd(scheme.group_size or max_span, max_span),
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
def _as_float(elements: tl.tensor, matrix: Matrix, SHIFT: tl.constexpr) -> tl.tensor:
    """The code that starts at bit `SHIFT` of each byte, as a float32 that is yet to be amplified."""
    if matrix.CODE == "integer":
        MASK: tl.constexpr = 255 if matrix.PER_ELEMENT == 1 else 15 << SHIFT
        SIGN: tl.constexpr = 128 if elements.dtype == tl.int8 else 0
        values = ((elements.to(tl.int32) ^ SIGN) & MASK).to(tl.float32, bitcast=True)
    elif matrix.CODE == "fp4":
        values = move_minifloat(elements.to(tl.int32) << (28 - SHIFT), 2, 1)
    elif matrix.CODE == "fp8 bytes":
        values = move_minifloat(elements.to(tl.int32) << 24, 4, 3)
    elif matrix.CODE == "iq4":
        codes = (elements >> SHIFT) & 15
        values = (tl.where(codes < 8, IQ4_LOW, IQ4_HIGH) >> ((codes & 7) * 8).to(tl.int64)).to(tl.int8).to(tl.float32)
    else:
        values = elements
    return values


@triton.jit
def load_codes(matrix: Matrix, rows: tl.tensor, block: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK_K], for that block of columns. They are finite beyond the last column too."""
    PER_ELEMENT: tl.constexpr = matrix.PER_ELEMENT
    ELEMENTS: tl.constexpr = (matrix.COLUMNS + PER_ELEMENT - 1) // PER_ELEMENT
    columns = block * (BLOCK_K // PER_ELEMENT) + tl.arange(0, BLOCK_K // PER_ELEMENT)
    elements = _load_tile(matrix.codes, rows, columns, matrix.ROW_STRIDE, ELEMENTS, matrix.COLUMNS % BLOCK_K == 0)
    codes = _as_float(elements, matrix, 0)
    if PER_ELEMENT == 2:
        codes = tl.interleave(codes, _as_float(elements, matrix, 4))
    return codes


@triton.jit
def amplify(x: tl.tensor, matrix: Matrix) -> tl.tensor:
    """Multiplies a tile of codes, or else their inputs, by the gain."""
    x = x.to(tl.float32)
    if matrix.CODE == "integer" and matrix.PER_ELEMENT == 2:  # A high nibble has stayed where it was.
        x *= tl.where(tl.arange(0, x.shape[1]) % 2 == 0, matrix.GAIN, matrix.GAIN / 16)[None, :]
    elif matrix.GAIN != 1:
        x *= matrix.GAIN
    return x


@triton.jit
def load_scales_and_offsets(matrix: Matrix, rows: tl.tensor, block: tl.tensor, BLOCK_K: tl.constexpr) -> tuple:
    """Each [rows, spans]. A weight is its amplified code times the scale, plus the offset if `HAS_OFFSETS`."""
    scales = _load_scales(matrix.scales, matrix.super_scales, matrix, rows, block, BLOCK_K)
    if matrix.global_scales is not None:
        scales *= tl.load(matrix.global_scales + rows)[:, None]
    if matrix.mins is not None:
        offsets = _load_scales(matrix.mins, matrix.super_mins, matrix, rows, block, BLOCK_K)
    elif matrix.zeros is not None:
        offsets = -scales * _load_by_group(matrix.zeros, matrix, rows, block, matrix.GROUP_SIZE, BLOCK_K).to(tl.float32)
    else:
        offsets = scales * -matrix.FIXED_ZERO
    if matrix.GAIN != 1:
        scales *= SCALE_GAIN
    return scales, offsets


@triton.jit
def by_span(x: tl.tensor, matrix: Matrix) -> tl.tensor:
    return tl.reshape(x, (x.shape[0], x.shape[1] // matrix.SPAN, matrix.SPAN))


@triton.jit
def load_weights(matrix: Matrix, rows: tl.tensor, block: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK_K], dequantized."""
    values = load_codes(matrix, rows, block, BLOCK_K)
    if matrix.scales is not None:
        scales, offsets = load_scales_and_offsets(matrix, rows, block, BLOCK_K)
        scaled = by_span(amplify(values, matrix), matrix) * scales[:, :, None]
        if matrix.HAS_OFFSETS:
            scaled += offsets[:, :, None]
        values = tl.reshape(scaled, values.shape)
    return values
