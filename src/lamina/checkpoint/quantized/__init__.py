"""The readers of quantized matrices in safetensors files. Each gives the codes as they are, in one of Lamina's schemes.

The config says which formats a checkpoint may have, and a module's own tensors say which of them it has.
"""

import torch

from lamina.checkpoint.lazy import LazyTensor
from lamina.checkpoint.quantized import floats, integers
from lamina.checkpoint.quantized.module import StoredModule
from lamina.quant.fp8 import FP8

PACKED_NAMES = (".qweight", ".weight_packed")  # They stand for a module's ".weight".


def open_quantized(module: StoredModule) -> LazyTensor | None:
    """None if the module's weight is plain floats."""
    if module.has("qweight"):
        return integers.open_awq(module) if module.config.method == "awq" else integers.open_gptq(module)
    if module.has("weight_packed"):
        is_fp4 = module.dtype_of("weight_packed") == torch.uint8
        return floats.open_fp4(module, "weight_packed") if is_fp4 else integers.open_packed(module)
    if module.has("blocks"):
        return floats.open_mxfp4_blocks(module)
    dtype = module.dtype_of("weight")
    if dtype == FP8:
        return floats.open_fp8(module)
    if dtype == torch.int8 and module.shape_of("weight") == module.view.stored_shape:
        return integers.open_int8(module)
    return floats.open_fp4(module, "weight") if dtype in (torch.int8, torch.uint8) else None
