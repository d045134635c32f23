"""Activation order: a matrix whose groups are scattered over its columns.

The kernels need a group's columns to be adjacent. So the columns are stored sorted by group, with a list of the input
that each multiplies. A rank's share has only some columns of each group, and -1 in that list pads them to whole runs.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lamina.quant import Grouped, QuantizedTensor
from lamina.quant.base import GROUP_COMPONENTS

PADDING = -1
MIN_RUN = 32  # the fewest columns with one scale that every kernel takes


@dataclass(frozen=True)
class Regrouping:
    scheme: Grouped  # whose groups are the runs
    order: Tensor  # [runs * run length]: the column in each place, or PADDING
    groups: Tensor  # [runs]: the group that each run is a part of

    @classmethod
    def of(cls, scheme: Grouped, group_of_column: Tensor) -> "Regrouping":
        assert scheme.group_size
        counts = group_of_column.bincount()
        size = math.gcd(scheme.group_size, MIN_RUN) if (counts % scheme.group_size).any() else scheme.group_size
        runs = (counts + size - 1) // size
        padding_before = (runs * size - counts).cumsum(0) - (runs * size - counts)
        sorted_groups, columns = group_of_column.sort(stable=True)
        order = torch.full((int(runs.sum()) * size,), PADDING)
        order[torch.arange(len(columns)) + padding_before[sorted_groups]] = columns
        return cls(replace(scheme, group_size=size), order, torch.arange(len(counts)).repeat_interleave(runs))

    def apply(self, tensor: QuantizedTensor, places: Tensor | None = None) -> QuantizedTensor:
        """`places` says where each column is in `tensor`, unless it is at its own index."""
        columns = self.order.clamp(min=0)  # Padding multiplies no input, so any code will do.
        codes = self.scheme.unpack_codes(tensor.codes).index_select(1, columns if places is None else places[columns])
        parts = tensor.components | {"codes": self.scheme.pack_codes(codes)}
        for name in parts.keys() & GROUP_COMPONENTS:
            parts[name] = parts[name][:, self.groups]
        return QuantizedTensor(self.scheme, len(self.order), **parts)
