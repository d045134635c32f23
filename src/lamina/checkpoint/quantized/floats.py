"""Matrices in fp8, NVFP4 and MXFP4."""

from dataclasses import replace

import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor, not_finite
from lamina.checkpoint.quantized.module import FLOAT_SCALES, StoredModule
from lamina.quant import QuantizedTensor, fp8
from lamina.quant.grouped import MXFP4, NVFP4, widen
from lamina.utils.numbers import ceil_div

NAN_CODE = 0x7F  # without its sign bit
MXFP4_BLOCK_BYTES = 16
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale")  # Despite its name, weight_scale_inv multiplies too.


def open_fp8(module: StoredModule) -> LazyTensor:
    columns = module.view.columns
    codes = module.rows("weight", columns, fp8.FP8)
    scales = module.scales(module.first_present(*SCALE_NAMES), (*FLOAT_SCALES, torch.uint8))
    stored = fp8.Fp8(group_size=scales.group_size)

    def read(start: int, stop: int) -> QuantizedTensor:
        values = scales.read(start, stop)
        values = MXFP4.decode_scales(values) if scales.dtype == torch.uint8 else values.float()
        block = codes(start, stop).view(torch.uint8)
        if (block & NAN_CODE).max() == NAN_CODE:
            raise not_finite([module.weight_name], stored)
        return QuantizedTensor(stored, columns, block, values)

    matrix = module.lazy(stored, read)
    assert fp8.SCHEME.group_size
    if scales.group_size is None:
        return matrix
    if scales.group_size % fp8.SCHEME.group_size:  # No kernel reads fp8 in smaller groups.
        return replace(matrix.dequantized(), target=None)
    return module.lazy(fp8.SCHEME, lambda start, stop: widen(read(start, stop), fp8.SCHEME))


def open_fp4(module: StoredModule, codes_name: str) -> LazyTensor:
    columns = module.view.columns
    codes = module.rows(codes_name, ceil_div(columns, 2), torch.uint8, torch.int8)
    scale_name = module.first_present(*SCALE_NAMES)
    scheme = NVFP4 if module.dtype_of(scale_name) == fp8.FP8 else MXFP4
    # transformers saves DeepSeek-V4's powers of two as floats unless they are e8m0 already.
    if module.dtype_of(scale_name) == torch.float32:
        scheme = scheme.with_float_scales()
    scales = module.rows(scale_name, scheme.num_groups(columns), fp8.FP8, torch.uint8, torch.float32)
    global_name = module.first_present("weight_scale_2", "weight_global_scale")
    global_scales = module.scales(global_name) if scheme.has_global_scale else None
    if global_scales and global_scales.group_size:
        raise module.misfit(global_name)

    def read_global(start: int, stop: int) -> Tensor | None:
        if global_scales is None:
            return None
        values = global_scales.read(start, stop).float()
        return values if global_name == "weight_scale_2" else 1 / values  # compressed-tensors divides by its own.

    def read(start: int, stop: int) -> QuantizedTensor:
        own_scales = scales(start, stop).view(scheme.scale_dtype)
        block = codes(start, stop).view(torch.uint8)
        return QuantizedTensor(scheme, columns, block, own_scales, global_scales=read_global(start, stop))

    return module.lazy(scheme, read)


def open_mxfp4_blocks(module: StoredModule) -> LazyTensor:
    """gpt-oss's experts. Unlike its floats, they are not transposed."""
    view = replace(module.view, transposed=False)
    groups = MXFP4.num_groups(view.columns)
    shape = replace(view, columns=groups).stored_shape
    blocks = module.open("blocks", (*shape, MXFP4_BLOCK_BYTES), [torch.uint8])
    scales = module.open("scales", shape, [torch.uint8])

    def read(start: int, stop: int) -> QuantizedTensor:
        codes = view.read(blocks, start, stop).flatten(1)
        return QuantizedTensor(MXFP4, view.columns, codes, view.read(scales, start, stop))

    return module.lazy(MXFP4, read)
