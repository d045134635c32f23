"""An fp8 matrix as a GPU's tensor cores take it: plain rows, with one scale each."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.ops.kv_formats import FP8, LARGEST_CODE, SMALLEST_PEAK, indexable, to_codes
from lamina.ops.matrix import PackedWeight, round_up

SIDE = 16  # cuBLAS wants both sides in multiples of this.


class Fp8Rows(PackedWeight):
    def __init__(self, outputs: int, inputs: int) -> None:
        super().__init__(outputs, inputs, FP8, packed=False)
        self.format, self._stored_shape = "fp8", (round_up(outputs, SIDE), round_up(inputs, SIDE))

    @property
    def nbytes(self) -> int:
        return super().nbytes + 4 * self._stored_shape[0]

    def place(self, memory: Tensor) -> None:
        codes, scales = memory.zero_().tensor_split([super().nbytes])
        super().place(codes)
        self.scales = scales.view(torch.float32)[:, None]

    def write(self, start: int, rows: Tensor, scales: Tensor | None = None) -> None:
        scales = _best_scales(rows) if scales is None else torch.where(scales == 0, 1, scales.float())
        own = slice(start, start + len(rows))
        indexable(self.data)[own] = indexable(self._codes(rows, scales))
        self.scales[own] = scales

    def read(self, start: int, stop: int) -> Tensor:
        return self.data[start:stop, : self.inputs].float() * self.scales[start:stop]

    def gather(self, rows: Tensor) -> Tensor:
        return indexable(self.data)[rows].view(FP8)[..., : self.inputs].float() * self.scales[rows]

    def groups(self, count: int, chosen: Tensor) -> Tensor:
        return self.gather(torch.arange(self.outputs, device=chosen.device).view(count, -1)[chosen])

    def scaled_product(self, x: Tensor) -> Tensor:
        """Rounds each token to fp8 too. The scales come afterwards, because only some cards can apply them by row."""
        scales, one = self.input_scale or _best_scales(x), x.new_ones(())
        y = torch._scaled_mm(self._codes(x, scales), self.data.T, one, one, out_dtype=torch.float32)
        return (y * scales * self.scales.T)[:, : self.outputs]

    def _codes(self, rows: Tensor, scales: Tensor | float) -> Tensor:
        return to_codes(pad(rows.float() / scales, (0, -self.inputs % SIDE)), FP8).contiguous()


def _best_scales(rows: Tensor) -> Tensor:
    return rows.float().abs().amax(1, keepdim=True).clamp(min=SMALLEST_PEAK) / LARGEST_CODE[FP8]
