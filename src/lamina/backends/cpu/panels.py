"""The layout in which the CPU's GEMMs read a weight. csrc/kernels/panels.h is its other side.

A panel holds 32 rows of the matrix, which are 32 columns of the output, so that a vector of sums never has to be
added across its lanes. It is a run of 128-byte lines, each with one 32-bit word for each row. A word holds that
row's weights for a few adjacent inputs.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.quant import QuantizedTensor, Scheme, Unquantized, fp8
from lamina.utils.numbers import ceil_div, round_up

PANEL_OUTPUTS = 32
K_BLOCK = 128  # Inputs that a kernel multiplies before it applies their scales.
CODE_GROUP = 32  # Quantized codes are padded to a multiple of this, which the int8 kernels read at once.


class PanelFormat(ABC):
    """How one scheme lies in a panel."""

    def __init__(self, scheme: Scheme, columns: int) -> None:
        self.scheme = scheme
        self.columns = columns

    @property
    def name(self) -> str:
        """Of the kernels' `Format`."""
        return self.scheme.name

    @property
    @abstractmethod
    def panel_bytes(self) -> int: ...

    @abstractmethod
    def pack(self, rows: QuantizedTensor, panels: Tensor) -> None:
        """Fills `panels`, bytes [rows / 32, panel_bytes]."""

    @abstractmethod
    def unpack(self, panels: Tensor) -> QuantizedTensor: ...


class FloatPanels(PanelFormat):
    """[inputs, rows], with the inputs padded to pairs. bfloat16 keeps each pair in one word."""

    def __init__(self, scheme: Unquantized, columns: int) -> None:
        super().__init__(scheme, columns)
        self._dtype = scheme.dtype
        # Integers, because PyTorch transposes them several times faster.
        self._unit = torch.int16 if scheme.dtype == torch.float16 else torch.int32

    @property
    def panel_bytes(self) -> int:
        return PANEL_OUTPUTS * round_up(self.columns, 2) * self._dtype.itemsize

    def pack(self, rows: QuantizedTensor, panels: Tensor) -> None:
        values = _pad_columns(rows.codes, 2).contiguous()
        if values.storage_offset() % 2:  # It could not be viewed as words.
            values = values.clone()
        panels.view(self._unit).view(len(panels), -1, PANEL_OUTPUTS).copy_(_to_panels(values.view(self._unit)))

    def unpack(self, panels: Tensor) -> QuantizedTensor:
        values = _from_panels(panels.view(self._unit)).view(self._dtype)
        return QuantizedTensor(self.scheme, self.columns, values[:, : self.columns])


class QuantizedPanels(PanelFormat):
    """Any global scales; then, for each K block, its scales, any zero points, and its codes.

    A word's bytes hold the inputs 0 2 1 3, so that shifts make pairs of 16-bit integers from it.
    """

    codes_per_word: ClassVar[int] = 4
    # For `_swap_bits`, which puts a word's codes in the kernels' order, and back again.
    swapped_bits: ClassVar[tuple[int, int]] = (0x0000FF00, 8)

    def __init__(self, scheme: Scheme, columns: int) -> None:
        super().__init__(scheme, columns)
        assert scheme.group_size is not None
        self._scales_per_block = K_BLOCK // scheme.group_size
        self._num_blocks = ceil_div(columns, K_BLOCK)
        self._header_bytes = 4 * PANEL_OUTPUTS if scheme.global_scale_range else 0
        self._scale_bytes = self._scales_per_block * scheme.scale_dtype.itemsize * PANEL_OUTPUTS  # of a K block
        self._zero_bytes = self._scales_per_block * PANEL_OUTPUTS // 2 if getattr(scheme, "has_zeros", False) else 0
        self._words_per_block = K_BLOCK // self.codes_per_word

    @property
    def panel_bytes(self) -> int:
        """A partial last K block has only the words that it needs."""
        code_bytes = 4 * PANEL_OUTPUTS * round_up(self.columns, CODE_GROUP) // self.codes_per_word
        return self._header_bytes + self._num_blocks * (self._scale_bytes + self._zero_bytes) + code_bytes

    def pack(self, rows: QuantizedTensor, panels: Tensor) -> None:
        assert rows.scales is not None
        codes = _pad_columns(rows.codes.view(torch.uint8), 4 * self._words_per_block)
        codes, scales = self._adapt(codes, rows.scales)
        parts = [scales, _swap_bits(_as_words(codes), *self.swapped_bits)]
        if rows.zeros is not None:
            zeros = _pad_columns(rows.zeros, self._scales_per_block)
            parts.insert(1, (zeros[:, 0::2] | zeros[:, 1::2] << 4).view(torch.int16))
        by_block = [_to_panel_bytes(part).view(len(panels), self._num_blocks, -1) for part in parts]
        body = torch.cat(by_block, dim=2).flatten(1)
        panels[:, self._header_bytes :] = body[:, : self.panel_bytes - self._header_bytes]
        if rows.global_scales is not None:
            panels[:, : self._header_bytes] = _to_panel_bytes(rows.global_scales)

    def unpack(self, panels: Tensor) -> QuantizedTensor:
        header, body = panels.tensor_split([self._header_bytes], dim=1)
        sizes = [self._scale_bytes, self._zero_bytes, 4 * PANEL_OUTPUTS * self._words_per_block]
        blocks = _pad_columns(body, sum(sizes)).unflatten(1, (self._num_blocks, -1))
        scale_bytes, zero_bytes, code_bytes = (part.contiguous() for part in blocks.split(sizes, dim=2))
        zeros = None
        if self._zero_bytes:
            pairs = _from_panels(zero_bytes.view(torch.int16)).view(torch.uint8)
            zeros = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
        scales = _from_panels(scale_bytes.view(self.scheme.scale_dtype))
        codes = _swap_bits(_from_panels(code_bytes.view(torch.int32)), *self.swapped_bits).view(self.scheme.code_dtype)
        global_scales = _from_panels(header.contiguous().view(torch.float32)) if self._header_bytes else None
        whole_blocks = QuantizedTensor(self.scheme, self._num_blocks * K_BLOCK, codes, scales, zeros, global_scales)
        return whole_blocks.slice_columns(range(self.columns))

    def _adapt(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The same weights as the kernels want them, with scales for whole K blocks."""
        return codes, _pad_columns(scales, self._scales_per_block)


class Fp8Panels(QuantizedPanels):
    def __init__(self, scheme: Scheme, columns: int) -> None:
        super().__init__(fp8.Fp8(group_size=K_BLOCK), columns)  # A row's one scale is repeated for each K block.

    def _adapt(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Multiplies each K block by the power of two that puts its largest code in fp8's top binade.

        That changes no weight, and lets the kernels read subnormal codes approximately, which is faster.
        """
        blocks = codes.unflatten(1, (-1, K_BLOCK))
        largest = self.scheme.decode((blocks & 0x7F).amax(2)).clamp(min=2**-9)
        factors = (fp8.FP8_MAX / largest).log2().floor().exp2()
        low = factors > 1
        if low.any():
            lifted = self.scheme.decode(blocks[low]) * factors[low][:, None]
            blocks = blocks.index_put((low,), lifted.to(fp8.FP8).view(torch.uint8))
        return blocks.flatten(1), scales / factors


class FourBitPanels(QuantizedPanels):
    """A word's low nibbles hold the inputs 0 2 1 3, and its high nibbles 4 6 5 7."""

    codes_per_word = 8
    swapped_bits = (0x0000F0F0, 12)  # inputs 0 1 2 3 4 5 6 7 to 0 4 2 6 1 5 3 7


# The schemes that the kernels read, by name.
PANEL_FORMATS: dict[str, type[FloatPanels] | type[QuantizedPanels]] = {
    "float32": FloatPanels,
    "bfloat16": FloatPanels,
    "float16": FloatPanels,
    "int8": QuantizedPanels,
    "fp8": Fp8Panels,
    "nvfp4": FourBitPanels,
    "int4": FourBitPanels,
}


def _to_panels(rows: Tensor) -> Tensor:
    """A view of [rows, n] as [panels, n, 32]."""
    return rows.unflatten(0, (-1, PANEL_OUTPUTS)).transpose(1, 2)


def _to_panel_bytes(rows: Tensor) -> Tensor:
    """[panels, bytes]"""
    return _to_panels(rows).flatten(1).contiguous().view(torch.uint8)


def _from_panels(panels: Tensor) -> Tensor:
    """From [panels, n * 32] to [rows, n]."""
    by_row = panels.view(len(panels), -1, PANEL_OUTPUTS).transpose(1, 2)
    return by_row.clone(memory_format=torch.contiguous_format).flatten(0, 1)


def _pad_columns(rows: Tensor, multiple: int) -> Tensor:
    missing = -rows.shape[1] % multiple
    return pad(rows, (0, missing)) if missing else rows


def _as_words(codes: Tensor) -> Tensor:
    if codes.storage_offset() % 4 or not codes.is_contiguous():
        codes = codes.clone(memory_format=torch.contiguous_format)
    return codes.view(torch.int32)


def _swap_bits(words: Tensor, mask: int, distance: int) -> Tensor:
    """Swaps the bits under `mask` with those `distance` places above them."""
    differing = ((words >> distance) ^ words) & mask
    return words ^ differing ^ (differing << distance)
