"""The panels of the grouped formats. csrc/kernels/grouped.h describes the layout."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lamina.backends.cpu import native
from lamina.backends.cpu.panels import (
    BYTE_ORDER,
    CODE_GROUP,
    K_BLOCK,
    LINE_BYTES,
    PANEL_OUTPUTS,
    PanelFormat,
    as_words,
    from_panels,
    pack_lines,
    pad_columns,
    swap_bits,
)
from lamina.quant import Grouped, QuantizedTensor
from lamina.quant.grouped import pack_nibbles, unpack_nibbles, widen
from lamina.utils.numbers import ceil_div, round_up

HEADER_ALIGNMENT = 64  # a cache line
HEADER_ORDER = ("scales", "mins", "zeros", "super_scales", "super_mins")
NIBBLE_ORDER = (0x0000F0F0, 12)  # for `swap_bits`: from the inputs 0 1 2 3 4 5 6 7 to 0 4 2 6 1 5 3 7
LOW_NIBBLES = 0x0F0F0F0F


def unit_inputs(scheme: Grouped) -> int:
    """How many inputs the kernels need to share a scale."""
    return 16 if scheme.code in ("fp4", "int6") else 32


def has_kernels(scheme: Grouped) -> bool:
    return (scheme.group_size or K_BLOCK) % unit_inputs(scheme) == 0


class GroupedPanels(PanelFormat):
    scheme: Grouped

    def __init__(self, scheme: Grouped, columns: int) -> None:
        # A group that spans several K blocks has its scale in each.
        super().__init__(replace(scheme, group_size=math.gcd(scheme.group_size or 0, K_BLOCK)), columns)
        self._num_blocks = ceil_div(columns, K_BLOCK)
        self._zero_bits = (4 if scheme.bits == 4 else 8) if scheme.has_zeros else 0
        self._global_bytes = LINE_BYTES if scheme.has_global_scale else 0
        self._fields: dict[str, tuple[slice, torch.dtype]] = {}  # their bytes in a K block's header
        layout = self.scheme.row_layout(K_BLOCK)
        self._lengths = {name: layout[name][0] for name in HEADER_ORDER if name in layout}  # for one K block
        end = 0
        for name, length in self._lengths.items():
            dtype = layout[name][1]
            row_bytes = ceil_div(length * self._zero_bits, 8) if name == "zeros" else length * dtype.itemsize
            self._fields[name] = slice(end, end + row_bytes * PANEL_OUTPUTS), dtype
            end += row_bytes * PANEL_OUTPUTS
        self._header_bytes = round_up(end, HEADER_ALIGNMENT)
        self._block_bytes = self._header_bytes + self._code_bytes(K_BLOCK)

    @property
    def name(self) -> str:
        return "grouped_int8" if self.scheme.code == "int8" else self.scheme.code

    @property
    def panel_bytes(self) -> int:
        """A partial last K block has only the lines that it needs."""
        code_bytes = self._code_bytes(round_up(self.columns, CODE_GROUP))
        return self._global_bytes + self._num_blocks * self._header_bytes + code_bytes

    def scaling(self) -> Any:
        return native.lib.Scaling(
            format=native.lib.ScaleFormat[self.scheme.scale_format],
            group_size=self.scheme.group_size,
            zero_bits=self._zero_bits,
            fixed_zero=self.scheme.fixed_zero,
            has_mins=self.scheme.has_mins,
            has_global_scale=self.scheme.has_global_scale,
            header_bytes=self._header_bytes,
            block_bytes=self._block_bytes,
        )

    def pack(self, rows: QuantizedTensor, panels: Tensor) -> None:
        if rows.scheme.group_size != self.scheme.group_size:
            rows = widen(rows, self.scheme)
        # The codes go first, so that all the threads share the page faults.
        codes = pad_columns(rows.codes, CODE_GROUP // self.scheme.codes_per_element)
        order = NIBBLE_ORDER if self.scheme.bits == 4 else BYTE_ORDER
        pack_lines(
            self._to_lines(codes),
            order,
            panels,
            self._global_bytes + self._header_bytes,
            self._block_bytes,
            self._code_bytes(K_BLOCK),
        )
        # The last K block may be short, but has all of its header.
        headers = panels[:, self._global_bytes :].unfold(1, self._header_bytes, self._block_bytes)
        for name, (place, dtype) in self._fields.items():
            part = pad_columns(getattr(rows, name), self._lengths[name]).unflatten(1, (self._num_blocks, -1))
            if name == "zeros" and self._zero_bits == 4:
                part = pack_nibbles(part)
            by_row = part.unflatten(0, (-1, PANEL_OUTPUTS)).permute(0, 2, 3, 1)
            headers[..., place].view(dtype).view(by_row.shape).copy_(by_row)
        if rows.global_scales is not None:
            panels[:, : self._global_bytes].view(torch.float32).copy_(rows.global_scales.reshape(-1, PANEL_OUTPUTS))

    def unpack(self, panels: Tensor) -> QuantizedTensor:
        global_bytes, body = panels.tensor_split([self._global_bytes], dim=1)
        blocks = pad_columns(body, self._block_bytes).unflatten(1, (self._num_blocks, -1))

        def by_row(place: slice, dtype: torch.dtype) -> Tensor:
            return from_panels(blocks[..., place].contiguous().view(dtype))

        parts = {name: by_row(*field) for name, field in self._fields.items()}
        if self._zero_bits == 4:
            zeros = unpack_nibbles(parts["zeros"].unflatten(1, (self._num_blocks, -1)))
            parts["zeros"] = zeros[..., : self._lengths["zeros"]].flatten(1)
        parts["codes"] = self._from_lines(by_row(slice(self._header_bytes, None), torch.int32))
        if self._global_bytes:
            parts["global_scales"] = from_panels(global_bytes.contiguous().view(torch.float32))
        return QuantizedTensor(self.scheme, self._num_blocks * K_BLOCK, **parts).slice_columns(range(self.columns))

    def _code_bytes(self, inputs: int) -> int:
        return inputs * self.scheme.bits // 8 * PANEL_OUTPUTS

    def _to_lines(self, codes: Tensor) -> Tensor:
        """Each row's word of each line, as bytes, and still in the order of the inputs."""
        if self.scheme.bits in (4, 8):
            return codes if self.scheme.bits == 4 else codes ^ 128  # The kernels read 8-bit codes as signed.
        units = as_words(codes).unflatten(1, (-1, unit_inputs(self.scheme) // 4))
        low = units & LOW_NIBBLES
        high = ((units >> 4 & LOW_NIBBLES) << self._high_shifts()).sum(2, keepdim=True, dtype=torch.int32)
        return torch.cat([low[..., 0::2] | low[..., 1::2] << 4, high], dim=2).flatten(1).view(torch.uint8)

    def _from_lines(self, lines: Tensor) -> Tensor:
        lines = swap_bits(lines, *(NIBBLE_ORDER if self.scheme.bits == 4 else BYTE_ORDER))
        if self.scheme.bits in (4, 8):
            return lines.view(torch.uint8) if self.scheme.bits == 4 else lines.view(torch.uint8) ^ 128
        units = lines.unflatten(1, (-1, unit_inputs(self.scheme) // 8 + 1))
        low = torch.stack([units[..., :-1], units[..., :-1] >> 4], dim=3).flatten(2) & LOW_NIBBLES
        high = units[..., -1:] >> self._high_shifts() & 0x01010101 * (2 ** (self.scheme.bits - 4) - 1)
        return (low | high << 4).flatten(1).view(torch.uint8)

    def _high_shifts(self) -> Tensor:
        """Where each word of a unit has its high bits, in the bytes of the last line."""
        return torch.arange(0, 8, self.scheme.bits - 4, dtype=torch.int32)
