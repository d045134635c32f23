"""The layout in which the CPU's GEMMs read a weight. csrc/kernels/panels.h is its other side.

A panel holds 32 rows of the matrix, which are 32 columns of the output, so that a vector of sums never has to be
added across its lanes. It is a run of 128-byte lines, each with one 32-bit word for each row. A word holds that
row's weights for a few adjacent inputs.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.backends.cpu import native
from lamina.quant import Grouped, QuantizedTensor, Scheme, Unquantized, fp8, int8
from lamina.utils.numbers import ceil_div, round_up

PANEL_OUTPUTS = 32
K_BLOCK = 128  # Inputs that a kernel multiplies before it applies their scales.
CODE_GROUP = 32  # Quantized codes are padded to a multiple of this, which the int8 kernels read at once.
LINE_BYTES = 4 * PANEL_OUTPUTS
EIGHT_BIT_BLOCK_BYTES = LINE_BYTES + K_BLOCK * PANEL_OUTPUTS
# For `swap_bits`. A word's bytes hold the inputs 0 2 1 3, so that shifts make pairs of 16-bit integers from it.
BYTE_ORDER = (0x0000FF00, 8)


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

    def scaling(self) -> Any:
        """The kernels' `Scaling`, for a format that they can multiply in int8."""
        return native.lib.Scaling()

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
        values = pad_columns(rows.codes, 2).contiguous()
        if values.storage_offset() % 2:  # It could not be viewed as words.
            values = values.clone()
        panels.view(self._unit).view(len(panels), -1, PANEL_OUTPUTS).copy_(to_panels(values.view(self._unit)))

    def unpack(self, panels: Tensor) -> QuantizedTensor:
        values = from_panels(panels.view(self._unit)).view(self._dtype)
        return QuantizedTensor(self.scheme, self.columns, values[:, : self.columns])


class EightBitPanels(PanelFormat):
    """For each K block, a float32 scale for each row, and then its codes."""

    @property
    def panel_bytes(self) -> int:
        """A partial last K block has only the words that it needs."""
        return PANEL_OUTPUTS * (4 * ceil_div(self.columns, K_BLOCK) + round_up(self.columns, CODE_GROUP))

    def pack(self, rows: QuantizedTensor, panels: Tensor) -> None:
        # A scale that several K blocks share is repeated for each.
        groups = torch.arange(0, self.columns, K_BLOCK) // (rows.scheme.group_size or self.columns)
        codes, scales = self._adapt(rows, rows.scales_and_mins()[0][:, groups])
        codes = codes[:, : round_up(self.columns, CODE_GROUP)]
        pack_lines(codes, BYTE_ORDER, panels, LINE_BYTES, EIGHT_BIT_BLOCK_BYTES, K_BLOCK * PANEL_OUTPUTS)
        panels.unfold(1, LINE_BYTES, EIGHT_BIT_BLOCK_BYTES).view(torch.float32).copy_(to_panels(scales))

    def unpack(self, panels: Tensor) -> QuantizedTensor:
        block_words = 1 + K_BLOCK // 4
        blocks = pad_columns(from_panels(panels.view(torch.int32)), block_words).unflatten(1, (-1, block_words))
        codes = swap_bits(blocks[..., 1:].flatten(1), *BYTE_ORDER).view(self.scheme.code_dtype)
        return QuantizedTensor(self.scheme, self.columns, codes[:, : self.columns], blocks[..., 0].view(torch.float32))

    @abstractmethod
    def _adapt(self, rows: QuantizedTensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The same weights as the kernels want them: bytes for whole K blocks, and their scales."""


class Int8Panels(EightBitPanels):
    def __init__(self, columns: int) -> None:
        super().__init__(int8.Int8(group_size=K_BLOCK), columns)

    def scaling(self) -> Any:
        return native.lib.Scaling(
            format=native.lib.ScaleFormat.float32,
            group_size=K_BLOCK,
            fixed_zero=128,
            header_bytes=LINE_BYTES,
            block_bytes=EIGHT_BIT_BLOCK_BYTES,
        )

    def _adapt(self, rows: QuantizedTensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        signed = rows.codes ^ 128 if isinstance(rows.scheme, Grouped) else rows.codes.view(torch.uint8)
        return pad_columns(signed, K_BLOCK), scales


class Fp8Panels(EightBitPanels):
    def __init__(self, columns: int) -> None:
        super().__init__(fp8.Fp8(group_size=K_BLOCK), columns)

    def _adapt(self, rows: QuantizedTensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Multiplies each K block by the power of two that puts its largest code in fp8's top binade.

        That changes no weight, and lets the kernels read subnormal codes approximately, which is faster.
        """
        blocks = pad_columns(rows.codes, K_BLOCK).unflatten(1, (-1, K_BLOCK))
        largest = self.scheme.decode((blocks & 0x7F).amax(2)).clamp(min=2**-9)
        factors = (fp8.FP8_MAX / largest).log2().floor().exp2()
        low = factors > 1
        if low.any():
            lifted = self.scheme.decode(blocks[low]) * factors[low][:, None]
            blocks = blocks.index_put((low,), lifted.to(fp8.FP8).view(torch.uint8))
        return blocks.flatten(1), scales / factors


def pack_lines(
    codes: Tensor, order: tuple[int, int], panels: Tensor, first: int, block_bytes: int, code_bytes: int
) -> None:
    """From bytes [rows, whole words] to lines, with `swap_bits` applied.

    A panel's lines start at its byte `first`. There are `code_bytes` of them in every `block_bytes`.
    """
    codes = codes if codes.stride(1) == 1 else codes.contiguous()
    lines = codes.shape[1] // 4
    gaps = (ceil_div(lines * LINE_BYTES, code_bytes) - 1) * (block_bytes - code_bytes)
    native.check_tensor(codes, (len(codes), 4 * lines), torch.uint8, 1)
    native.check_tensor(panels, (len(codes) // PANEL_OUTPUTS, first + lines * LINE_BYTES + gaps), torch.uint8, 0)
    call = native.lib.PackLines(
        words=codes.data_ptr(),
        panels=len(panels),
        lines=lines,
        row_bytes=codes.stride(0),
        mask=order[0],
        distance=order[1],
        first_line=panels.data_ptr() + first,
        panel_bytes=panels.shape[1],
        block_bytes=block_bytes,
        block_lines=code_bytes // LINE_BYTES,
    )
    native.run_now(call, "portable", torch.get_num_threads())


def to_panels(rows: Tensor) -> Tensor:
    """A view of [rows, n] as [panels, n, 32]."""
    return rows.unflatten(0, (-1, PANEL_OUTPUTS)).transpose(1, 2)


def from_panels(panels: Tensor) -> Tensor:
    """From [panels, n * 32] to [rows, n]."""
    by_row = panels.view(len(panels), -1, PANEL_OUTPUTS).transpose(1, 2)
    return by_row.clone(memory_format=torch.contiguous_format).flatten(0, 1)


def pad_columns(rows: Tensor, multiple: int) -> Tensor:
    missing = -rows.shape[1] % multiple
    return pad(rows, (0, missing)) if missing else rows


def as_words(codes: Tensor) -> Tensor:
    if codes.storage_offset() % 4 or not codes.is_contiguous():
        codes = codes.clone(memory_format=torch.contiguous_format)
    return codes.view(torch.int32)


def swap_bits(words: Tensor, mask: int, distance: int) -> Tensor:
    """Swaps the bits under `mask` with those `distance` places above them."""
    differing = ((words >> distance) ^ words) & mask
    return words ^ differing ^ (differing << distance)
