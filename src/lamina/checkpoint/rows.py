"""Matrices that have not been read yet, and ways to combine them. Only a block of rows is ever in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lamina.ops.linear import GATE_BLOCK
from lamina.ops.matrix import round_up


@dataclass(frozen=True)
class Rows:
    outputs: int
    inputs: int
    read: Callable[[int, int], Tensor]  # rows [start, stop)

    @classmethod
    def of(cls, tensor: Tensor) -> "Rows":
        return cls(tensor.shape[0], tensor.shape[1], lambda start, stop: tensor[start:stop])

    def whole(self) -> Tensor:
        return self.read(0, self.outputs)


def stacked(*parts: Rows) -> Rows:
    """One after another, so that one product does the work of several."""

    def read(start: int, stop: int) -> Tensor:
        pieces = []
        for part in parts:
            if start < part.outputs and stop > 0:
                pieces.append(part.read(max(start, 0), min(stop, part.outputs)))
            start, stop = start - part.outputs, stop - part.outputs
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return Rows(sum(part.outputs for part in parts), parts[0].inputs, read)


def gated(gate: Rows, up: Rows) -> Rows:
    """Alternating blocks of the two, as `ops.gated_linear` wants them. Read it in whole pairs of blocks."""

    def read(start: int, stop: int) -> Tensor:
        blocks = []
        for part in (gate, up):
            rows = part.read(start // 2, min(stop // 2, part.outputs))
            if len(rows) % GATE_BLOCK:
                rows = pad(rows, (0, 0, 0, -len(rows) % GATE_BLOCK))
            blocks.append(rows.unflatten(0, (-1, GATE_BLOCK)))
        return torch.stack(blocks, dim=1).flatten(0, 2)

    return Rows(2 * round_up(gate.outputs, GATE_BLOCK), gate.inputs, read)
