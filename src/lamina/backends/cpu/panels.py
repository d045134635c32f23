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

from lamina.ops.weight import PackedWeight, ReadRows, WeightSpec
from lamina.quant import QuantizedTensor, Scheme, Unquantized, fp8
from lamina.utils.numbers import ceil_div, round_up

PANEL_OUTPUTS = 32
GATE_OUTPUTS = PANEL_OUTPUTS // 2  # A gated weight's panel is this many gate rows, then the matching up rows.
K_BLOCK = 128  # Inputs that a kernel multiplies before it applies their scales.


class PanelFormat(ABC):
    """How one scheme lies in a panel."""

    def __init__(self, scheme: Scheme, columns: int) -> None:
        self.scheme = scheme
        self.columns = columns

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
    """Any global scales; then, for each K block, its scales and its codes.

    A word has its even inputs in its low half and its odd ones in its high half, so that shifts and masks make
    pairs of 16-bit integers from it.
    """

    codes_per_word: ClassVar[int] = 4
    scales_per_block: ClassVar[int] = 1

    def __init__(self, scheme: Scheme, columns: int) -> None:
        assert scheme.zero_dtype is None, "this layout has no place for zero points"
        super().__init__(scheme, columns)
        self._num_blocks = ceil_div(columns, K_BLOCK)
        self._header_bytes = 4 * PANEL_OUTPUTS if scheme.global_scale_range else 0
        self._scale_bytes = self.scales_per_block * scheme.scale_dtype.itemsize * PANEL_OUTPUTS  # of a K block
        self._words_per_block = K_BLOCK // self.codes_per_word

    @property
    def panel_bytes(self) -> int:
        """A partial last K block has only the words that it needs."""
        code_bytes = 4 * PANEL_OUTPUTS * ceil_div(self.columns, self.codes_per_word)
        return self._header_bytes + self._num_blocks * self._scale_bytes + code_bytes

    def pack(self, rows: QuantizedTensor, panels: Tensor) -> None:
        assert rows.scales is not None
        codes = _pad_columns(rows.codes.view(torch.uint8), 4 * self._words_per_block)
        codes, scales = self._adapt(codes, rows.scales)
        words = self._even_inputs_first(_as_words(codes))
        by_block = [_to_panel_bytes(part).view(len(panels), self._num_blocks, -1) for part in (scales, words)]
        body = torch.cat(by_block, dim=2).flatten(1)
        panels[:, self._header_bytes :] = body[:, : self.panel_bytes - self._header_bytes]
        if rows.global_scales is not None:
            panels[:, : self._header_bytes] = _to_panel_bytes(rows.global_scales)

    def unpack(self, panels: Tensor) -> QuantizedTensor:
        header, body = panels.tensor_split([self._header_bytes], dim=1)
        block_bytes = self._scale_bytes + 4 * PANEL_OUTPUTS * self._words_per_block
        blocks = _pad_columns(body, block_bytes).unflatten(1, (self._num_blocks, block_bytes))
        scale_bytes, code_bytes = (part.contiguous() for part in blocks.tensor_split([self._scale_bytes], dim=2))
        scales = _from_panels(scale_bytes.view(self.scheme.scale_dtype))
        codes = self._inputs_in_order(_from_panels(code_bytes.view(torch.int32))).view(self.scheme.code_dtype)
        global_scales = _from_panels(header.contiguous().view(torch.float32)) if self._header_bytes else None
        whole_blocks = QuantizedTensor(self.scheme, self._num_blocks * K_BLOCK, codes, scales, None, global_scales)
        return whole_blocks.slice_columns(range(self.columns))

    def _adapt(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The same weights as the kernels want them, with scales for whole K blocks."""
        return codes, _pad_columns(scales, self.scales_per_block)

    def _even_inputs_first(self, words: Tensor) -> Tensor:
        return _swap_bits(words, 0x0000FF00, 8)  # inputs 0 1 2 3 to 0 2 1 3

    def _inputs_in_order(self, words: Tensor) -> Tensor:
        return _swap_bits(words, 0x0000FF00, 8)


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


class Nvfp4Panels(QuantizedPanels):
    codes_per_word = 8
    scales_per_block = K_BLOCK // 16

    def _even_inputs_first(self, words: Tensor) -> Tensor:
        # inputs 0 1 2 3 4 5 6 7 to 0 2 1 3 4 6 5 7, and then to 0 2 4 6 1 3 5 7
        return super()._even_inputs_first(_swap_bits(words, 0x00F000F0, 4))

    def _inputs_in_order(self, words: Tensor) -> Tensor:
        return _swap_bits(super()._inputs_in_order(words), 0x00F000F0, 4)


# The schemes that the kernels read, by name.
PANEL_FORMATS: dict[str, type[FloatPanels] | type[QuantizedPanels]] = {
    "float32": FloatPanels,
    "bfloat16": FloatPanels,
    "float16": FloatPanels,
    "int8": QuantizedPanels,
    "fp8": Fp8Panels,
    "nvfp4": Nvfp4Panels,
}


class PanelWeight(PackedWeight):
    """Each of its matrices is padded to whole panels."""

    def __init__(self, spec: WeightSpec) -> None:
        super().__init__(spec)
        self.format: PanelFormat = PANEL_FORMATS[spec.scheme.name](spec.scheme, spec.in_features)  # type: ignore[arg-type]
        # The outputs that a matrix has after any gating, and how many of them a panel gives.
        self.width = spec.out_features // 2 if spec.gated else spec.out_features
        self._outputs_per_panel = GATE_OUTPUTS if spec.gated else PANEL_OUTPUTS
        self._panels_per_matrix = ceil_div(self.width, self._outputs_per_panel)
        self.num_panels = spec.num_matrices * self._panels_per_matrix
        self.data = torch.empty(0, dtype=torch.uint8)  # [panels, panel_bytes], once it is loaded

    @property
    def nbytes(self) -> int:
        return self.num_panels * self.format.panel_bytes

    def load(self, memory: Tensor, read: ReadRows) -> None:
        self.data = memory.view(self.num_panels, -1)
        panels_at_once = ceil_div(self.block_elements, PANEL_OUTPUTS * self.in_features)
        for matrix, panels in enumerate(self.data.split(self._panels_per_matrix)):
            for first in range(0, len(panels), panels_at_once):
                start = first * self._outputs_per_panel
                outputs = range(start, min(start + panels_at_once * self._outputs_per_panel, self.width))
                rows = self._read_in_panel_order(read, matrix * self.out_features, outputs)
                self.format.pack(rows, panels[first : first + panels_at_once])

    def unpack(self, rows: Tensor | slice) -> QuantizedTensor:
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(self.spec.num_rows))
        matrix = rows // self.out_features
        is_up = rows % self.out_features // self.width  # always 0 unless it is gated
        output = rows % self.width
        panel = matrix * self._panels_per_matrix + output // self._outputs_per_panel
        row_in_panel = is_up * GATE_OUTPUTS + output % self._outputs_per_panel
        needed, place = panel.unique(return_inverse=True)
        unpacked = self.format.unpack(self.data.index_select(0, needed))
        return unpacked.map_rows(lambda part: part.index_select(0, place * PANEL_OUTPUTS + row_in_panel))

    def _read_in_panel_order(self, read: ReadRows, first_row: int, outputs: range) -> QuantizedTensor:
        def read_padded(offset: int) -> QuantizedTensor:
            rows = read(offset + outputs.start, offset + outputs.stop)
            missing = -len(outputs) % self._outputs_per_panel
            return rows.map_rows(lambda part: pad(part, (0, 0, 0, missing))) if missing else rows

        def interleave(gate_and_up: list[Tensor]) -> Tensor:
            return torch.stack([part.unflatten(0, (-1, GATE_OUTPUTS)) for part in gate_and_up], dim=1).flatten(0, 2)

        if not self.spec.gated:
            return read_padded(first_row)
        return QuantizedTensor.combine_rows([read_padded(first_row), read_padded(first_row + self.width)], interleave)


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
