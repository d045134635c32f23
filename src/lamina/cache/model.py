"""A model's cache: a list of layers, and a record of what each row holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from lamina.cache.layer import CacheShape, Calibration, LayerCache, LayerSpec
from lamina.cache.offload import KVOffloader
from lamina.utils.devices import CPU


@dataclass(frozen=True)
class CacheLayout:
    """Each layer's kind and storage format: all that is needed to size a cache without making one."""

    specs: Sequence[LayerSpec]
    dtypes: Sequence[torch.dtype]
    device: torch.device
    calibrations: Sequence[Calibration] = ()
    offloaded: bool = False  # The layers live on the host, and take turns in a few seats on the device.

    @property
    def seats(self) -> list[tuple[LayerSpec, torch.dtype, int]]:
        """Each layer's. Offloaded layers that are alike share two."""
        layers = enumerate(zip(self.specs, self.dtypes, strict=True))
        return [(spec, dtype, index % 2 if self.offloaded else index) for index, (spec, dtype) in layers]

    def device_bytes(self, extent: CacheShape) -> int:
        return sum(spec.nbytes(extent, dtype) for spec, dtype, _ in set(self.seats))

    def nbytes(self, extent: CacheShape) -> int:
        return sum(spec.nbytes(extent, dtype) for spec, dtype in zip(self.specs, self.dtypes, strict=True))

    def bytes_touched(self, positions: range) -> int:
        return sum(spec.bytes_touched(positions, dtype) for spec, dtype in zip(self.specs, self.dtypes, strict=True))


class KVCache:
    """Every method works in place, so recorded steps keep their addresses."""

    def __init__(self, layout: CacheLayout, extent: CacheShape) -> None:
        self.layout, self.extent = layout, extent
        memory = {seat: seat[0].allocate(extent, seat[1], layout.device) for seat in dict.fromkeys(layout.seats)}
        self.layers, self._shuttle = [memory[seat] for seat in layout.seats], None
        for index, calibration in enumerate(layout.calibrations):
            self.layers[index] = self.layers[index].calibrated(calibration)
        if layout.offloaded:
            seats, self.layers = self.layers, [spec.allocate(extent, dtype, CPU) for spec, dtype, _ in layout.seats]
            self._shuttle = KVOffloader(self.layers, seats, layout.device)
        self.tokens: list[list[int]] = [[] for _ in range(extent.rows)]
        self.prompt_lengths = [0] * extent.rows  # Of the longest prompt that a row's tokens were computed for.
        self._written = [0] * extent.rows  # The furthest that each row has reached: a crop restores no evicted entry.

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def on_device(self, rows: Sequence[int]) -> Iterable[LayerCache]:
        """The layers for one step over these rows. Take each only when the one before it is done with."""
        return self._shuttle.visits(slice(min(rows), max(rows) + 1)) if self._shuttle else self.layers

    def length(self, row: int) -> int:
        return len(self.tokens[row])

    def append(self, row: int, token_ids: Sequence[int], prompt_length: int = 0) -> None:
        """Records tokens that a step has written."""
        self.tokens[row] += token_ids
        self.prompt_lengths[row] = max(self.prompt_lengths[row], prompt_length)
        self._written[row] = max(self._written[row], self.length(row))

    def can_crop(self, row: int, length: int) -> bool:
        if not 0 <= length <= self.length(row):
            return False
        return length == 0 or all(layer.can_resume(length, self._written[row]) for layer in self.layers)

    def crop(self, row: int, length: int) -> None:
        if not self.can_crop(row, length):
            raise ValueError(f"row {row} no longer holds what it needs to go back to {length} tokens")
        del self.tokens[row][length:]
        if length == 0:
            self._written[row] = self.prompt_lengths[row] = 0

    def reset(self) -> None:
        for row in range(self.extent.rows):
            self.crop(row, 0)

    def reorder(self, sources: Mapping[int, int]) -> None:
        """Gives each row named what `sources[row]` held before the call. Rows may be selected, repeated or swapped."""
        moves = {row: source for row, source in sources.items() if row != source}
        while moves:
            needed = set(moves.values())
            unneeded = [row for row in moves if row not in needed]
            for row in unneeded:
                self._copy_row(row, self, moves.pop(row))
            if not unneeded:
                self._rotate_cycle(moves)

    def inherit(self, smaller: "KVCache") -> None:
        """Takes over the rows of the cache that this one replaces."""
        # A ring that gains rollback slots would seem to hold entries that the smaller one had already evicted.
        if smaller.extent.rollback == self.extent.rollback and self.extent.covers(smaller.extent):
            for row in range(smaller.extent.rows):
                self._copy_row(row, smaller, row)

    def _rotate_cycle(self, moves: dict[int, int]) -> None:
        first = row = next(iter(moves))
        spare = KVCache(self.layout, CacheShape(1, self.extent.capacity, self.extent.rollback))
        spare._copy_row(0, self, first)
        while (source := moves.pop(row)) != first:
            self._copy_row(row, self, source)
            row = source
        self._copy_row(row, spare, 0)

    def _copy_row(self, row: int, source: "KVCache", source_row: int) -> None:
        self.crop(row, 0)  # An interrupted copy leaves an empty row, never a mixed one.
        written = source._written[source_row]
        if written:
            if source._shuttle:
                source._shuttle.settle()
            for ours, theirs in zip(self.layers, source.layers, strict=True):
                ours.copy_row(row, theirs, source_row, written)
        self._written[row], self.prompt_lengths[row] = written, source.prompt_lengths[source_row]
        self.tokens[row] = list(source.tokens[source_row])
