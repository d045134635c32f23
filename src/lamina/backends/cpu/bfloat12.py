"""bfloat16 panels in 12 bits a weight, without loss. csrc/kernels/bfloat12.h describes the layout."""

import numpy as np
import torch
from torch import Tensor

from lamina.backends.cpu import native
from lamina.backends.cpu.panels import PANEL_OUTPUTS, FloatPanels, PanelFormat, pad_columns
from lamina.quant import QuantizedTensor, Unquantized
from lamina.utils.numbers import round_up

BFLOAT16 = Unquantized(dtype=torch.bfloat16)
HEADER_BYTES = 64
TABLE_BYTES = 16  # After them, the header has the index of the panel's first exception.
STRIP_INPUTS = 4
STRIP_WEIGHTS = STRIP_INPUTS * PANEL_OUTPUTS
MAX_INPUTS = 2**18  # An exception has 24 bits for its place in the panel.
WEIGHTS_PER_EXCEPTION = 256  # With more exceptions than this allows, putting them back costs what was gained.
NO_MORE_EXCEPTIONS = 0xFFFFFFFF


class TooManyExceptionsError(Exception):
    pass


class Bfloat12Panels(PanelFormat):
    """It holds one matrix's exceptions, which each call of `pack` adds to."""

    def __init__(self, columns: int, rows: int, config: native.KernelConfig) -> None:
        super().__init__(BFLOAT16, columns)
        self._config = config
        self._padded = FloatPanels(BFLOAT16, round_up(columns, STRIP_INPUTS))
        self._panel_weights = PANEL_OUTPUTS * self._padded.columns
        self._max_exceptions = rows * columns // WEIGHTS_PER_EXCEPTION
        self._exception_lists = [np.empty(0, np.uint32)]
        self._num_words = 0
        self._num_panels = 0

    @property
    def name(self) -> str:
        return "bfloat12"

    @property
    def panel_bytes(self) -> int:
        return HEADER_BYTES + self._panel_weights * 3 // 2

    @property
    def exceptions(self) -> np.ndarray:
        """uint32: those of all the panels, one list after another."""
        if len(self._exception_lists) > 1:
            self._exception_lists = [np.concatenate(self._exception_lists)]
        return self._exception_lists[0]

    def pack(self, rows: QuantizedTensor, panels: Tensor) -> None:
        native.check_tensor(panels, (len(panels), self.panel_bytes), torch.uint8, 0)
        codes = pad_columns(rows.codes, STRIP_INPUTS)
        uncompressed = torch.empty(len(panels), self._padded.panel_bytes, dtype=torch.uint8)
        self._padded.pack(QuantizedTensor(BFLOAT16, self._padded.columns, codes), uncompressed)
        lists = np.empty((len(panels), self._panel_weights + 1), np.uint32)
        counts = np.empty(len(panels), np.int32)
        call = native.lib.CompressPanels(
            bfloat16=uncompressed.data_ptr(),
            panels=len(panels),
            inputs=self._padded.columns,
            bfloat12=panels.data_ptr(),
            exceptions=lists.ctypes.data,
            counts=counts.ctypes.data,
        )
        native.run_now(call, self._config.isa, self._config.threads)

        _first_exceptions(panels.numpy())[:] = self._num_words + counts.cumsum() - counts
        self._exception_lists.append(
            np.concatenate([words[:count] for words, count in zip(lists, counts, strict=True)])
        )
        self._num_words += int(counts.sum())
        self._num_panels += len(panels)
        if self._num_words - self._num_panels > self._max_exceptions:
            raise TooManyExceptionsError

    def unpack(self, panels: Tensor) -> QuantizedTensor:
        stored = panels.numpy()
        strips = stored[:, HEADER_BYTES:].reshape(len(stored), -1, STRIP_WEIGHTS * 3 // 2)
        nibbles = strips[..., STRIP_WEIGHTS:]
        indices = np.concatenate([nibbles & 15, nibbles >> 4], axis=2)
        weights = np.empty((*indices.shape, 2), np.uint8)  # the low byte and the high one
        weights[..., 0] = strips[..., :STRIP_WEIGHTS]
        for panel, table in enumerate(stored[:, :TABLE_BYTES]):
            weights[panel, ..., 1] = table.take(indices[panel])
        # A strip goes from [column / 4, pair of inputs, 16 bytes] to [pair of inputs, column / 4, 16 bytes].
        by_quad = torch.from_numpy(weights).flatten().view(torch.int64).view(len(stored), -1, PANEL_OUTPUTS // 4, 2, 2)
        uncompressed = by_quad.transpose(2, 3).flatten(1).view(torch.uint8)
        ends = np.flatnonzero(self.exceptions == NO_MORE_EXCEPTIONS)
        for panel_bytes, first in zip(uncompressed.numpy(), _first_exceptions(stored), strict=True):
            words = self.exceptions[first : ends[ends.searchsorted(first)]]
            panel_bytes[2 * (words >> 8) + 1] = words & 255
        return self._padded.unpack(uncompressed).slice_columns(range(self.columns))


def _first_exceptions(panels: np.ndarray) -> np.ndarray:
    return panels[:, TABLE_BYTES : TABLE_BYTES + 8].view(np.int64)[:, 0]
