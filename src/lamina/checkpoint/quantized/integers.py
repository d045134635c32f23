"""Matrices of integers: GPTQ's, AWQ's and compressed-tensors'. All pack their codes into int32, lowest bits first."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lamina.checkpoint.lazy import LazyTensor, ReadFloats
from lamina.checkpoint.quantized.config import integer_scheme
from lamina.checkpoint.quantized.module import FLOAT_SCALES, Scales, StoredModule
from lamina.quant import QuantizedTensor
from lamina.quant.grouped import unpack_nibbles
from lamina.utils.numbers import ceil_div

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Column j of each eight is in this nibble of their word.
WORDS = (torch.int32,)


def open_gptq(module: StoredModule) -> LazyTensor:
    rows, columns = module.view.rows, module.view.columns
    bits = _bits_that_fit(module, "qweight", lambda bits: (_words(columns, bits), rows))
    qweight = module.open("qweight", module.shape_of("qweight"), WORDS)
    scales, groups = _scales_by_column(module)
    qzeros = module.open("qzeros", (groups, _words(rows, bits)), WORDS)

    def zeros(start: int, stop: int) -> Tensor:
        offset = module.config.zero_offset
        if 32 % bits:
            return (_read_across(qzeros.read, bits, start, stop) + offset) & (2**bits - 1)
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
        in_every_code = offset * (2**32 - 1) // (2**bits - 1)
        return _read_across(lambda index: qzeros.read(index) + in_every_code, bits, start, stop)

    # With 8 bits and no zero points, a faster kernel applies.
    is_symmetric = bits == 8 and bool((zeros(0, rows) == 128).all())

    def codes(start: int, stop: int) -> Tensor:
        return qweight.read((slice(None), slice(start, stop))).T

    return _from_words(module, bits, codes, scales, None if is_symmetric else zeros, "g_idx")


def open_awq(module: StoredModule) -> LazyTensor:
    rows, columns = module.view.rows, module.view.columns
    qweight = module.open("qweight", (columns, _words(rows, 4)), WORDS)
    scales, groups = _scales_by_column(module)
    qzeros = module.open("qzeros", (groups, _words(rows, 4)), WORDS)
    scheme = integer_scheme(4, scales.group_size, scales.dtype, has_zeros=True)

    def read(start: int, stop: int) -> QuantizedTensor:
        codes = scheme.pack_codes(_read_across(qweight.read, 4, start, stop, AWQ_NIBBLES))
        zeros = _read_across(qzeros.read, 4, start, stop, AWQ_NIBBLES)
        return QuantizedTensor(scheme, columns, codes, scales.read(start, stop), zeros)

    return module.lazy(scheme, read)


def open_packed(module: StoredModule) -> LazyTensor:
    """compressed-tensors' "pack-quantized". Its codes and zero points are signed, and stored plus half their range."""
    rows, columns = module.view.rows, module.view.columns
    bits = _bits_that_fit(module, "weight_packed", lambda bits: (rows, _words(columns, bits)))
    codes = module.rows("weight_packed", _words(columns, bits), torch.int32)
    scales = module.scales("weight_scale")
    if not module.has("weight_zero_point") or module.dtype_of("weight_zero_point") == torch.int8:
        return _from_words(module, bits, codes, scales, _unpacked_zeros(module, bits), "weight_g_idx")
    groups = ceil_div(columns, scales.group_size or columns)
    packed = module.open("weight_zero_point", (_words(rows, bits), groups), WORDS)

    def zeros(start: int, stop: int) -> Tensor:
        return _read_across(lambda index: packed.read(index[1]).T, bits, start, stop)

    return _from_words(module, bits, codes, scales, zeros, "weight_g_idx")


def open_int8(module: StoredModule) -> LazyTensor:
    """compressed-tensors' "int-quantized" and "naive-quantized": a signed byte for each code."""
    columns = module.view.columns
    codes = module.rows("weight", columns, torch.int8)
    scales = module.scales("weight_scale")
    zeros = _unpacked_zeros(module, 8)
    scheme = integer_scheme(8, scales.group_size, scales.dtype, has_zeros=zeros is not None)

    def read(start: int, stop: int) -> QuantizedTensor:
        unsigned = codes(start, stop).view(torch.uint8) ^ 128
        return QuantizedTensor(
            scheme, columns, unsigned, scales.read(start, stop), zeros(start, stop) if zeros else None
        )

    return _in_its_order(module, module.lazy(scheme, read), "weight_g_idx")


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """From int32 [rows, n] to a uint8 for each code, any padding included. A code may straddle two words."""
    packed = _as_bytes(words)
    if bits in (4, 8):
        return unpack_nibbles(packed) if bits == 4 else packed
    stream = np.unpackbits(packed.numpy(), axis=1, bitorder="little")
    by_code = stream[:, : stream.shape[1] // bits * bits].reshape(len(stream), -1, bits)
    return torch.from_numpy(np.packbits(by_code, axis=2, bitorder="little")[..., 0])


def _from_words(
    module: StoredModule, bits: int, words: ReadFloats, scales: Scales, zeros: ReadFloats | None, order_name: str
) -> LazyTensor:
    columns = module.view.columns
    scheme = integer_scheme(bits, scales.group_size, scales.dtype, has_zeros=zeros is not None)
    shift = 0 if zeros else scheme.fixed_zero - 2 ** (bits - 1)  # A narrow code's middle moves to the scheme's.

    def read(start: int, stop: int) -> QuantizedTensor:
        if bits == 4:
            codes = _as_bytes(words(start, stop))[:, : ceil_div(columns, 2)]
        else:
            codes = scheme.pack_codes(unpack_words(words(start, stop), bits)[:, :columns] + shift)
        return QuantizedTensor(scheme, columns, codes, scales.read(start, stop), zeros(start, stop) if zeros else None)

    return _in_its_order(module, module.lazy(scheme, read), order_name)


def _in_its_order(module: StoredModule, matrix: LazyTensor, part: str) -> LazyTensor:
    group_size = matrix.stored.group_size
    if not (group_size and module.has(part)):
        return matrix
    groups = module.open(part, (matrix.columns,), (torch.int32, torch.int64)).read(...).to(torch.int64, copy=True)
    if groups.min() < 0 or groups.max() >= matrix.stored.num_groups(matrix.columns):
        raise module.mismatch(f"has groups in {module.full_name(part)} that its scales lack")
    is_in_order = torch.equal(groups, torch.arange(matrix.columns) // group_size)
    return matrix if is_in_order else matrix.in_activation_order(groups)


def _unpacked_zeros(module: StoredModule, bits: int) -> ReadFloats | None:
    if not module.has("weight_zero_point"):
        return None
    zeros = module.scales("weight_zero_point", [torch.int8])
    if zeros.group_size != module.scales("weight_scale").group_size:
        raise module.misfit("weight_zero_point")
    return lambda start, stop: zeros.read(start, stop).view(torch.uint8) + 2 ** (bits - 1)


def _scales_by_column(module: StoredModule) -> tuple[Scales, int]:
    """GPTQ's and AWQ's are [groups, rows]. Returns the number of groups too."""
    rows, columns = module.view.rows, module.view.columns
    for _, size in [*module.config.blocks, (1, columns)]:
        groups = ceil_div(columns, size)
        if module.shape_of("scales") == (groups, rows):
            break
    stored = module.open("scales", (groups, rows), FLOAT_SCALES)

    def read(start: int, stop: int) -> Tensor:
        return stored.read((slice(None), slice(start, stop))).T

    return Scales(size if groups > 1 else None, stored.dtype, read), groups


def _read_across(
    read: Callable[[tuple[slice, slice]], Tensor], bits: int, start: int, stop: int, places: list[int] | None = None
) -> Tensor:
    """[rows, n] of a tensor that is [n, words], and so packs the codes of several rows together."""
    first = start // 32  # 32 codes are a whole number of words
    codes = unpack_words(read((slice(None), slice(first * bits, ceil_div(stop, 32) * bits))), bits).T
    if places:
        codes = codes.unflatten(0, (-1, len(places)))[:, places].flatten(0, 1)
    return codes[start - 32 * first : stop - 32 * first].contiguous()


def _bits_that_fit(module: StoredModule, part: str, shape_for: Callable[[int], tuple[int, int]]) -> int:
    for bits in module.config.bit_widths:
        if module.shape_of(part) == shape_for(bits):
            return bits
    raise module.misfit(part)


def _words(codes: int, bits: int) -> int:
    return ceil_div(codes * bits, 32)


def _as_bytes(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
