"""Matrices that have not been read yet, and ways to combine them. Only a block of rows is ever in memory."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.ops.linear import GATE_BLOCK
from lamina.ops.matrix import BLOCK_WEIGHTS, CHUNK, PANEL, round_up

Read = Callable[[int, int], Tensor]  # rows [start, stop)


@dataclass(frozen=True)
class LazyTensor:
    outputs: int
    inputs: int
    read: Read
    names: tuple[str, ...] = ()  # of the checkpoint's modules that it comes from
    format: str | None = None  # that it is to be stored in; None is the model's dtype
    scales: "LazyTensor | None" = None  # [outputs, chunks]: those that the format must use

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tensor.shape[0], tensor.shape[1], lambda start, stop: tensor[start:stop])

    def whole(self) -> Tensor:
        return self.read(0, self.outputs)

    def blocks(self) -> Iterator[Tensor]:
        size = max(1, BLOCK_WEIGHTS // self.inputs)
        return (self.read(start, min(start + size, self.outputs)) for start in range(0, self.outputs, size))

    def part(self, first: int, end: int) -> "LazyTensor":
        def read(start: int, stop: int) -> Tensor:
            return self.read(first + start, first + stop)

        return replace(self, outputs=end - first, read=read, scales=self.scales and self.scales.part(first, end))

    def pick(self, indices: range, size: int = 1) -> "LazyTensor":
        """Some adjacent blocks of `size` rows, such as a rank's heads."""
        return self.part(indices.start * size, indices.stop * size)

    def columns(self, kept: range) -> "LazyTensor":
        def read(start: int, stop: int) -> Tensor:
            return self.read(start, stop)[:, kept.start : kept.stop]

        if len(kept) == self.inputs:
            return self
        scales = self.scales
        if scales and scales.inputs > 1:  # They are by chunk, and hold only if the cut is on a chunk's edge.
            chunks = range(kept.start // CHUNK, round_up(kept.stop, CHUNK) // CHUNK)
            scales = None if kept.start % CHUNK else scales.columns(chunks)
        return replace(self, inputs=len(kept), read=read, scales=scales)

    def split(self, count: int) -> list["LazyTensor"]:
        size = self.outputs // count
        return [self.part(start, start + size) for start in range(0, self.outputs, size)]

    def transposed(self) -> "LazyTensor":
        """For a small matrix. Scales by row and chunk no longer apply, but a whole tensor's does."""
        own, scales = self.scales, None
        if own and self.format == "nvfp4":
            scales = LazyTensor(self.inputs, 1, lambda start, stop: own.read(0, 1).expand(stop - start, 1))
        return LazyTensor(self.inputs, self.outputs, lambda a, b: self.whole().T[a:b], self.names, self.format, scales)


def stacked(*parts: LazyTensor) -> LazyTensor:
    """One after another, so that one product does the work of several."""
    starts = [0, *itertools.accumulate(part.outputs for part in parts)]

    def read(start: int, stop: int) -> Tensor:
        indices = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
        pieces = [parts[i].read(max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i]) for i in indices]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return _combined(stacked, parts, starts[-1], read)


def gated(gate: LazyTensor, up: LazyTensor) -> LazyTensor:
    """Alternating blocks of the two, as `ops.gated_linear` wants them. Read it in whole pairs of blocks."""

    def read(start: int, stop: int) -> Tensor:
        blocks = [_padded(part, start // 2, stop // 2).unflatten(0, (-1, GATE_BLOCK)) for part in (gate, up)]
        return torch.stack(blocks, dim=1).flatten(0, 2)

    return _combined(gated, (gate, up), 2 * round_up(gate.outputs, GATE_BLOCK), read)


def in_whole_panels(rows: LazyTensor) -> LazyTensor:
    return _combined(in_whole_panels, (rows,), round_up(rows.outputs, PANEL), lambda a, b: _padded(rows, a, b))


def _padded(rows: LazyTensor, start: int, stop: int) -> Tensor:
    block = rows.read(start, min(stop, rows.outputs))
    return pad(block, (0, 0, 0, stop - rows.outputs)) if stop > rows.outputs else block


def _combined(
    combine: Callable[..., LazyTensor], parts: tuple[LazyTensor, ...], outputs: int, read: Read
) -> LazyTensor:
    """One matrix has one format. Where the parts ask for several, it keeps the model's dtype."""
    names = tuple(dict.fromkeys(name for part in parts for name in part.names))
    if len({part.format for part in parts}) > 1:
        return LazyTensor(outputs, parts[0].inputs, read, names)
    scales = [part.scales for part in parts]
    if len({own and own.inputs for own in scales}) > 1:
        scales = [None]
    return LazyTensor(outputs, parts[0].inputs, read, names, parts[0].format, combine(*scales) if all(scales) else None)
