"""A weight matrix as the native kernels read it: in panels, compressed where it can be."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.backends.cpu import bfloat12
from lamina.backends.cpu.grouped_panels import GroupedPanels, has_kernels
from lamina.backends.cpu.native import KernelConfig
from lamina.backends.cpu.panels import K_BLOCK, PANEL_OUTPUTS, FloatPanels, Fp8Panels, Int8Panels, PanelFormat
from lamina.ops.weight import PackedWeight, ReadRows, WeightSpec
from lamina.quant import Grouped, QuantizedTensor, Unquantized
from lamina.utils.memory import large_buffer
from lamina.utils.numbers import ceil_div

GATE_OUTPUTS = PANEL_OUTPUTS // 2  # A gated weight's panel is this many gate rows, then the matching up rows.
CODE_BLOCKS = 8  # Codes are packed so many blocks at once. They are small, and each pass has many short steps.
SAMPLED_ROWS = 128  # from which the size of each input's weights is judged
MAX_UNEVENNESS = 8  # An input whose weights are within this factor of the usual size is not equalized.


def panel_format(spec: WeightSpec) -> PanelFormat | None:
    """None if the kernels cannot read the scheme."""
    scheme = spec.scheme
    if isinstance(scheme, Unquantized):
        return FloatPanels(scheme, spec.columns)
    has_a_scale_per_block = (scheme.group_size or K_BLOCK) % K_BLOCK == 0
    if isinstance(scheme, Grouped):
        is_plain_int8 = scheme.code == "int8" and scheme.fixed_zero and spec.input_order is None
        if not (is_plain_int8 and has_a_scale_per_block):
            return GroupedPanels(scheme, spec.columns) if has_kernels(scheme) else None
    if has_a_scale_per_block and scheme.name in ("int8", "fp8"):
        return Int8Panels(spec.columns) if scheme.name == "int8" else Fp8Panels(spec.columns)
    return None


class PanelWeight(PackedWeight):
    """Each of its matrices is padded to whole panels. With a `compressor`, bfloat16 is stored as bfloat12."""

    def __init__(self, spec: WeightSpec, compressor: KernelConfig | None = None) -> None:
        super().__init__(spec)
        uncompressed = panel_format(spec)
        assert uncompressed
        self._uncompressed = uncompressed
        self.format: PanelFormat = self._uncompressed
        if compressor:
            self.format = bfloat12.Bfloat12Panels(spec.in_features, spec.num_rows, compressor)
        # The outputs that a matrix has after any gating, and how many of them a panel gives.
        self.width = spec.out_features // 2 if spec.gated else spec.out_features
        self._outputs_per_panel = GATE_OUTPUTS if spec.gated else PANEL_OUTPUTS
        self._panels_per_matrix = ceil_div(self.width, self._outputs_per_panel)
        self.num_panels = spec.num_matrices * self._panels_per_matrix
        self.data = torch.empty(0, dtype=torch.uint8)  # [panels, panel_bytes], once it is loaded
        self.input_factors: Tensor | None = None

    @property
    def is_compressed(self) -> bool:
        return self.format is not self._uncompressed

    @property
    def nbytes(self) -> int:
        return self.num_panels * self.format.panel_bytes

    def load(self, memory: Tensor, read: ReadRows) -> None:
        try:
            self._pack(memory, read)
        except bfloat12.TooManyExceptionsError:
            self.format = self._uncompressed
            self._pack(large_buffer(self.nbytes), read)

    def unload(self) -> None:
        self.data = torch.empty(0, dtype=torch.uint8)

    def _pack(self, memory: Tensor, read: ReadRows) -> None:
        self.data = memory.view(self.num_panels, -1)
        is_rounded_as_read = self.scheme.name in ("bfloat16", "float16")
        sample_step = max(1, self.spec.num_rows // SAMPLED_ROWS)
        input_sizes = torch.zeros(self.in_features)
        block_elements = self.block_elements * (1 if isinstance(self.scheme, Unquantized) else CODE_BLOCKS)
        panels_at_once = ceil_div(block_elements, PANEL_OUTPUTS * self.in_features)
        for matrix, panels in enumerate(self.data.split(self._panels_per_matrix)):
            for first in range(0, len(panels), panels_at_once):
                start = first * self._outputs_per_panel
                outputs = range(start, min(start + panels_at_once * self._outputs_per_panel, self.width))
                rows = self._read_in_panel_order(read, matrix * self.out_features, outputs)
                self.format.pack(rows, panels[first : first + panels_at_once])
                if is_rounded_as_read:
                    input_sizes += rows.codes[::sample_step].float().abs_().sum(0)
        if is_rounded_as_read and self.spec.num_rows >= PANEL_OUTPUTS:
            self.input_factors = equalizing_factors(input_sizes)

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


def equalizing_factors(sizes: Tensor) -> Tensor | None:
    """From the size of each input's weights, the powers of two that would make them alike, unless they are already.

    A model may make an input huge and its weights tiny, or the reverse. In int16, a huge one would leave few bits to
    the others that share its scale.
    """
    ratios = (sizes / sizes.median()).nan_to_num(nan=1, posinf=1)
    is_uneven = (ratios > MAX_UNEVENNESS) | (ratios < 1 / MAX_UNEVENNESS) & (ratios > 0)
    if not is_uneven.any():
        return None
    factors = torch.where(is_uneven, ratios.log2().round().clamp(-30, 30).exp2(), 1)
    return pad(factors, (0, -len(factors) % K_BLOCK), value=1)
