"""One forward pass as data: the tokens of several sequences packed end to end, with no padding to mask."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lamina.ops.indexing import select


@dataclass(frozen=True)
class AttentionOptions:
    fused: bool = True  # Off: the score matrix is materialized.
    implicit_mask: bool = True  # Off: causality comes from a mask tensor.
    query_block: int | None = None  # The reference attends for this many queries at a time.
    fast_exp: bool = False
    fused_rope: bool = True


@dataclass(frozen=True)
class SequenceSpan:
    """The tokens that one sequence has in a batch."""

    slot: int
    tokens: slice  # indices into the batch
    positions: range

    def split(self, size: int) -> Iterator["SequenceSpan"]:
        """Into spans of at most `size` tokens."""
        for offset in range(0, len(self.positions), size):
            positions = self.positions[offset : offset + size]
            first = self.tokens.start + offset
            yield SequenceSpan(self.slot, slice(first, first + len(positions)), positions)


@dataclass(frozen=True)
class ForwardBatch:
    """Every tensor is int32 [tokens]. A sequence's tokens are adjacent, at consecutive positions."""

    token_ids: Tensor
    slots: Tensor  # each token's sequence, as its slot in the KV cache
    positions: Tensor
    rope_lengths: Tensor  # position + 1, or for a token of the prompt, the whole prompt's length
    max_query_len: int  # No sequence has more tokens than this in the batch.
    options: AttentionOptions = AttentionOptions()
    max_seq_len: int = 0  # Where shapes are static, attention reads this many positions.
    host_spans: tuple[SequenceSpan, ...] = ()  # Given where reading the tensors back would stall a GPU.
    shared: dict[Any, Any] = field(default_factory=dict)  # What one layer computed for all, such as RoPE's angles.
    # For the last layer: the indices of the only tokens whose outputs are needed. All tokens are still cached.
    wanted: Tensor | None = None

    def wanted_rows(self, x: Tensor) -> Tensor:
        """From [tokens, ...]."""
        return x if self.wanted is None else select(x, self.wanted)

    def first_tokens(self, count: int) -> "ForwardBatch":
        return replace(
            self,
            token_ids=self.token_ids[:count],
            slots=self.slots[:count],
            positions=self.positions[:count],
            rope_lengths=self.rope_lengths[:count],
            host_spans=tuple(span for span in self.host_spans if span.tokens.stop <= count),
        )

    def spans(self) -> Iterator[SequenceSpan]:
        if self.host_spans:
            yield from self.host_spans
            return
        positions = self.positions.tolist()
        start = 0
        for slot, tokens in itertools.groupby(self.slots.tolist()):
            count = len(list(tokens))
            yield SequenceSpan(slot, slice(start, start + count), range(positions[start], positions[start] + count))
            start += count
