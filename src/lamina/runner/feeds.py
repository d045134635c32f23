"""From lists of tokens to a step's tensors."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from lamina.ops import AttentionOptions, ForwardBatch
from lamina.ops.step import Run
from lamina.utils.devices import CPU


@dataclass(frozen=True)
class ScheduledSequence:
    """Tokens for one row, to follow the `start` that it holds."""

    row: int
    token_ids: Sequence[int]
    start: int
    prompt_length: int
    outputs: int  # Logits are wanted for this many of the last tokens.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True)
class GraphKey:
    """Upper bounds on a step. Steps of one shape share a recording."""

    tokens: int
    longest_run: int
    outputs: int
    options: AttentionOptions
    width: int = 0  # the longest row, where shapes are static
    as_narrow: bool = False  # However many rows its products have, they round as a single row's do.

    @classmethod
    def exact(cls, feeds: Sequence[ScheduledSequence], options: AttentionOptions) -> "GraphKey":
        counts = [len(feed.token_ids) for feed in feeds]
        return cls(sum(counts), max(counts), sum(feed.outputs for feed in feeds), options)


class InputBuffers:
    """Fixed tensors for the steps of one shape. They lie in one buffer, which reaches a GPU in one copy."""

    def __init__(self, shape: GraphKey, device: torch.device = CPU) -> None:
        self._shape, self._runs = shape, tuple[Run, ...]()
        self._host = torch.zeros(4 * shape.tokens + shape.outputs, dtype=torch.int32)
        self._buffer = self._host if device == CPU else torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self.token_ids, *self._places, self.outputs = self._buffer.split([shape.tokens] * 4 + [shape.outputs])

    @cached_property
    def _numbers(self) -> memoryview:
        return self._host.numpy().data

    def step(self) -> ForwardBatch:
        (rows, positions, lengths), shape = self._places, self._shape
        return ForwardBatch(
            self.token_ids, rows, positions, lengths, shape.longest_run, shape.options, shape.width, self._runs
        )

    def fill(self, feeds: Sequence[ScheduledSequence], padded: bool = False) -> tuple[int, int]:
        """Returns how many tokens and outputs are live. Padding repeats the last token, and so changes nothing."""
        token_ids: list[int] = []
        rows: list[int] = []
        positions: list[int] = []
        lengths: list[int] = []
        outputs: list[int] = []  # the tokens whose logits are wanted
        for feed in feeds:
            token_ids += feed.token_ids
            rows += [feed.row] * len(feed.token_ids)
            positions += range(feed.start, feed.end)
            lengths += (max(position + 1, feed.prompt_length) for position in range(feed.start, feed.end))
            outputs += range(len(token_ids) - feed.outputs, len(token_ids))
        room = self._shape.tokens
        for place, numbers in enumerate((token_ids, rows, positions, lengths)):
            own = array("i", numbers + numbers[-1:] * (room - len(numbers)) if padded else numbers)
            self._numbers[place * room : (place + 1) * room][: len(own)] = own
        self._numbers[4 * room : 4 * room + len(outputs)] = array("i", outputs)
        if self._buffer is not self._host:
            self._buffer.copy_(self._host, non_blocking=True)  # The driver takes its own copy of unpinned memory.
            self._runs = () if padded else tuple(_runs(feeds))
        return len(token_ids), len(outputs)


def _runs(feeds: Sequence[ScheduledSequence]) -> Iterator[Run]:
    first = 0
    for feed in feeds:
        yield Run(feed.row, slice(first, first + len(feed.token_ids)), range(feed.start, feed.end))
        first += len(feed.token_ids)
