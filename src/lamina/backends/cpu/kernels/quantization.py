"""Quantizes weights as their schemes do, but fast enough for every load."""

from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.tape import KERNELS, Tape
from lamina.quant import QuantizedTensor, Scheme, fp8, int8, nvfp4


@KERNELS.register(ops.quantize)
def quantize(tape: Tape, x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> QuantizedTensor:
    if scheme not in (int8.SCHEME, fp8.SCHEME, nvfp4.SCHEME):
        return NotImplemented
    native.check(scale is not None or not scheme.global_scale_range, "a tensor's scale")
    rows, columns = x.shape
    layout = scheme.row_layout(columns)
    codes, scales = (tape.empty(rows, length, dtype=dtype) for length, dtype in (layout["codes"], layout["scales"]))
    call = native.lib.Quantize(
        x=tape.address(x, rows, columns),
        rows=rows,
        columns=columns,
        format=native.lib.Format[scheme.name],
        given_scales=tape.address(scale, rows, 1),
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        first_shift=nvfp4.SCALE_SHIFTS[0],
        last_shift=nvfp4.SCALE_SHIFTS[-1],
    )
    tape.add(call)
    return QuantizedTensor(scheme, columns, codes, scales, global_scales=scale if scheme.global_scale_range else None)
