"""Quantizing weights as they load, and activations as they run."""

from torch import Tensor

from lamina.ops.op import Op
from lamina.quant import QuantizedTensor, Scheme
from lamina.quant.fp8 import to_fp8


@Op
def quantize(x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> QuantizedTensor:
    """`Scheme.quantize` of float32 [rows, columns]. It is an op so that a back end can do it faster."""
    return scheme.quantize(x, scale)


@Op
def fake_quantize_fp8(x: Tensor, scale: float) -> Tensor:
    """Rounds x to the values that fp8 with this scale holds, and keeps its dtype. Large ones saturate."""
    return (to_fp8(x.float() / scale).float() * scale).to(x.dtype)
