"""One forward pass as data: packed tokens with their rows and positions. There is no padding to mask."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class AttentionOptions:
    fused: bool = True  # Off: the score matrix is materialised.
    implicit_mask: bool = True  # Off: causality comes from a mask tensor.
    query_chunk: int | None = None  # The reference attends to this many queries at a time.
    fast_exp: bool = False
    fused_rope: bool = True


@dataclass(frozen=True)
class Run:
    """The tokens that one row has in a step."""

    row: int
    tokens: slice
    positions: range


@dataclass(frozen=True)
class ForwardBatch:
    """Every tensor is int32 [tokens]. A row's tokens are adjacent, at consecutive positions."""

    token_ids: Tensor
    rows: Tensor
    positions: Tensor
    lengths: Tensor  # The sequence's length as each token knows it: the whole prompt's, for a token of the prompt.
    longest_run: int  # No row has more tokens than this in the step.
    options: AttentionOptions = AttentionOptions()
    width: int = 0  # For static shapes: no row is longer than this.
    known_runs: tuple[Run, ...] = ()  # Where reading the tensors would stall a GPU.
    shared: dict[Any, Any] = field(default_factory=dict)  # What one layer computed for all, such as RoPE's angles.

    def first_tokens(self, count: int) -> "ForwardBatch":
        tensors = {name: value[:count] for name, value in vars(self).items() if isinstance(value, Tensor)}
        runs = tuple(run for run in self.known_runs if run.tokens.stop <= count)
        return replace(self, known_runs=runs, **tensors)  # type: ignore[arg-type]

    def runs(self) -> Iterator[Run]:
        if self.known_runs:
            yield from self.known_runs
            return
        positions, start = self.positions.tolist(), 0
        for row, tokens in itertools.groupby(self.rows.tolist()):
            count = len(list(tokens))
            yield Run(row, slice(start, start + count), range(positions[start], positions[start] + count))
            start += count
