"""A model's KV cache: a list of layers, and a record of the tokens that each slot holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lamina.cache.base import CacheShape, LayerCache
from lamina.cache.layout import CacheLayout, Offloader
from lamina.utils.memory import HOST


class KVCache:
    """Every method works in place, so captured graphs keep their addresses."""

    def __init__(self, layout: CacheLayout, shape: CacheShape) -> None:
        self.layout = layout
        self.shape = shape
        self.dummy_slot = shape.num_slots if layout.has_dummy_slot else None
        self.tokens: list[list[int]] = [[] for _ in range(shape.num_slots)]
        self.prompt_lengths = [0] * shape.num_slots  # Of the longest prompt that a slot's tokens were computed for.
        # The furthest that each slot has reached: truncating does not bring back what a ring has overwritten.
        self._written = [0] * shape.num_slots

        allocated = layout.allocated_shape(shape)
        buffers = layout.device_buffers
        memory = {key: key.spec.allocate(allocated, key.dtype, layout.device) for key in dict.fromkeys(buffers)}
        self.layers = [memory[key] for key in buffers]
        for index, calibration in enumerate(layout.calibrations):
            self.layers[index] = self.layers[index].calibrated(calibration)
        self._offloader: Offloader | None = None
        if layout.offloader:
            host_layers = [key.spec.allocate(allocated, key.dtype, HOST) for key in buffers]
            self._offloader = layout.offloader(host_layers, self.layers)
            self.layers = host_layers

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def device_layers(self, slots: Sequence[int]) -> Iterable[LayerCache]:
        """The layers for one step over these slots. Take each only when the one before it has been used."""
        if self._offloader:
            return self._offloader.stream_layers(slice(min(slots), max(slots) + 1))
        return self.layers

    def num_computed_tokens(self, slot: int) -> int:
        return len(self.tokens[slot])

    def append(self, slot: int, token_ids: Sequence[int], prompt_length: int = 0) -> None:
        """Records tokens that a step has written."""
        self.tokens[slot] += token_ids
        self.prompt_lengths[slot] = max(self.prompt_lengths[slot], prompt_length)
        self._written[slot] = max(self._written[slot], len(self.tokens[slot]))

    def can_truncate(self, slot: int, length: int) -> bool:
        if not 0 <= length <= len(self.tokens[slot]):
            return False
        return length == 0 or all(layer.can_resume(length, self._written[slot]) for layer in self.layers)

    def truncate(self, slot: int, length: int) -> None:
        if not self.can_truncate(slot, length):
            raise ValueError(f"slot {slot} no longer holds what it needs to go back to {length} tokens")
        del self.tokens[slot][length:]
        if length == 0:
            self._written[slot] = 0
            self.prompt_lengths[slot] = 0

    def reset(self) -> None:
        for slot in range(self.shape.num_slots):
            self.truncate(slot, 0)

    def reorder(self, sources: Mapping[int, int]) -> None:
        """Gives each slot named what `sources[slot]` held before the call. Slots may be repeated or swapped."""
        moves = {slot: source for slot, source in sources.items() if slot != source}
        while moves:
            still_needed = set(moves.values())
            free_to_overwrite = [slot for slot in moves if slot not in still_needed]
            for slot in free_to_overwrite:
                self._copy_slot(slot, self, moves.pop(slot))
            if not free_to_overwrite:
                self._rotate_cycle(moves)

    def copy_from(self, smaller: "KVCache") -> None:
        """Takes over the slots of the cache that this one replaces."""
        # A ring with more room for rollback would seem to hold entries that the smaller one had already overwritten.
        if smaller.shape.max_draft_tokens == self.shape.max_draft_tokens and self.shape.covers(smaller.shape):
            for slot in range(smaller.shape.num_slots):
                self._copy_slot(slot, smaller, slot)

    def _rotate_cycle(self, moves: dict[int, int]) -> None:
        """Carries out one cycle of the moves through a spare slot, and removes it from them."""
        first = next(iter(moves))
        spare = KVCache(replace(self.layout, has_dummy_slot=False), replace(self.shape, num_slots=1))
        spare._copy_slot(0, self, first)
        slot = first
        while (source := moves.pop(slot)) != first:
            self._copy_slot(slot, self, source)
            slot = source
        self._copy_slot(slot, spare, 0)

    def _copy_slot(self, slot: int, source: "KVCache", source_slot: int) -> None:
        self.truncate(slot, 0)  # An interrupted copy leaves an empty slot, never a mixed one.
        written = source._written[source_slot]
        if written:
            if source._offloader:
                source._offloader.synchronize()
            for target, origin in zip(self.layers, source.layers, strict=True):
                target.copy_slot(slot, origin, source_slot, written)
        self._written[slot] = written
        self.prompt_lengths[slot] = source.prompt_lengths[source_slot]
        self.tokens[slot] = list(source.tokens[source_slot])
