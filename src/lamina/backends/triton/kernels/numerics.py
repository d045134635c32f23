"""Functions of single elements that several kernels share."""

import triton
import triton.language as tl

from lamina.quant import fp8

FP8_MAX = tl.constexpr(fp8.FP8_MAX)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (1 + tl.exp(2 * x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    log1p = tl.where(rounded == 0, small, tl.log(1 + small) * small / rounded)  # This undoes the sum's rounding.
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN stays NaN, so that it reaches the logits."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(y)) / 2 is sigmoid(2y).
    elif ACTIVATION == "quick_gelu":
        x = x * sigmoid(1.702 * x)
    elif ACTIVATION == "sigmoid":
        x = sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION == "identity")
    return x


@triton.jit
def round_to_integer(x: tl.tensor) -> tl.tensor:
    """To the nearest, and of two to the even one, for magnitudes below 2^22."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000  # Beside 1.5 * 2^23, a float's step is 1.


@triton.jit
def encode_fp8(x: tl.tensor) -> tl.tensor:
    """From float32 to the nearest e4m3, as a byte. Large values saturate. It needs no fp8 in the hardware."""
    magnitude = clamp(tl.abs(x), 0.0, FP8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)  # Drops 20 bits, and moves the bias to 7.
    code = tl.where(magnitude < 0.015625, round_to_integer(magnitude * 512), normal)
    code = tl.where(x == x, code, 0x7F)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def move_minifloat(bits: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """A small float at the top of an int32, with its fields moved to a float32's.

    That has another bias, and so is 2^(128 - 2^(EXPONENT - 1)) times too small.
    """
    FIELDS: tl.constexpr = ((1 << (EXPONENT + MANTISSA)) - 1) << (23 - MANTISSA)
    return ((bits >> (8 - EXPONENT)) & (FIELDS - 2**31)).to(tl.float32, bitcast=True)


@triton.jit
def decode_fp8(codes: tl.tensor) -> tl.tensor:
    """From e4m3 to float32. Where it comes as bytes, the code for NaN is read as 480."""
    return (
        move_minifloat(codes.to(tl.int32) << 24, 4, 3) * 2.0**120 if codes.dtype == tl.uint8 else codes.to(tl.float32)
    )


@triton.jit
def rms_normalize(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """Each row of [rows, block], whose columns from `WIDTH` on are zero."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]
