"""Quantizes weights as their schemes do, but fast enough for every load."""

import torch
from torch import Tensor

from lamina import ops
from lamina.backends.cpu import native
from lamina.backends.cpu.tape import KERNELS, Tape
from lamina.quant import Grouped, QuantizedTensor, Scheme, fp8, int4, int8, nvfp4

# The schemes that the kernel knows, and what its search for each scale tries.
CANDIDATES = {int8.SCHEME: (), fp8.SCHEME: (), nvfp4.SCHEME: nvfp4.SCALE_SHIFTS, int4.SCHEME: int4.STEP_COUNTS}


@KERNELS.register(ops.quantize)
def quantize(tape: Tape, x: Tensor, scheme: Scheme, scale: Tensor | None = None) -> QuantizedTensor:
    if scheme not in CANDIDATES:
        return NotImplemented
    native.check(scale is not None or not scheme.global_scale_range, "a tensor's scale")
    rows, columns = x.shape
    parts = {
        name: tape.empty(rows, length, dtype=dtype)
        for name, (length, dtype) in scheme.row_layout(columns).items()
        if name != "global_scales"
    }
    candidates = torch.tensor(CANDIDATES[scheme], dtype=torch.float32)
    call = native.lib.Quantize(
        x=tape.address(x, rows, columns),
        rows=rows,
        columns=columns,
        format=native.lib.Format[scheme.code if isinstance(scheme, Grouped) else scheme.name],
        given_scales=tape.address(scale, rows, 1),
        candidates=tape.address(candidates, len(candidates)),
        num_candidates=len(candidates),
        **{name: part.data_ptr() for name, part in parts.items()},
    )
    tape.add(call)
    return QuantizedTensor(scheme, columns, **parts, global_scales=scale if scheme.global_scale_range else None)
