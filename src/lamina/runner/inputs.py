"""From lists of tokens to a `ForwardBatch`, in tensors that keep their addresses."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from lamina.ops import AttentionOptions, ForwardBatch
from lamina.ops.batch import SequenceSpan
from lamina.utils.memory import HOST
from lamina.utils.numbers import round_up

ALIGNMENT = 4  # elements. Triton compiles a kernel anew for an address that is no multiple of 16 bytes.


@dataclass(frozen=True)
class ScheduledSequence:
    """A sequence's new tokens in one step. They follow the `start` tokens that its slot holds."""

    slot: int
    token_ids: Sequence[int]
    start: int
    prompt_length: int
    num_logits: int  # Logits are wanted for this many of the last tokens.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True)
class GraphKey:
    """Upper bounds on a step. Steps with equal keys share a graph."""

    num_tokens: int
    max_query_len: int
    num_logits: int
    options: AttentionOptions
    max_seq_len: int = 0  # where shapes are static
    batch_invariant: bool = False  # A token's result is the same bits whatever else is in the step.

    @classmethod
    def exact(cls, sequences: Sequence[ScheduledSequence], options: AttentionOptions) -> "GraphKey":
        query_lens = [len(sequence.token_ids) for sequence in sequences]
        num_logits = sum(sequence.num_logits for sequence in sequences)
        return cls(sum(query_lens), max(query_lens), num_logits, options)


class InputBuffers:
    """The inputs of the steps of one key. They lie in one buffer, which reaches a GPU in one copy."""

    def __init__(self, key: GraphKey, device: torch.device = HOST) -> None:
        self._key = key
        self._stride = round_up(key.num_tokens, ALIGNMENT)
        self._host = torch.zeros(4 * self._stride + key.num_logits, dtype=torch.int32)
        self._device = self._host if device == HOST else torch.zeros(len(self._host), dtype=torch.int32, device=device)
        *parts, self.logits_indices = self._device.split([self._stride] * 4 + [key.num_logits])
        self.token_ids, self._slots, self._positions, self._rope_lengths = (part[: key.num_tokens] for part in parts)
        self._host_spans: tuple[SequenceSpan, ...] = ()

    @cached_property
    def _host_view(self) -> memoryview:
        """Writing through it is several times faster than through PyTorch."""
        return self._host.numpy().data

    def batch(self) -> ForwardBatch:
        key = self._key
        return ForwardBatch(
            self.token_ids,
            self._slots,
            self._positions,
            self._rope_lengths,
            key.max_query_len,
            key.options,
            key.max_seq_len,
            self._host_spans,
        )

    def fill(self, sequences: Sequence[ScheduledSequence], dummy_slot: int | None = None) -> tuple[int, int]:
        """Returns how many tokens and logits the sequences have.

        With `dummy_slot`, the rest of the buffers is padded with the dummy sequence: token 0 at position 0 of that
        slot, which nothing else reads.
        """
        token_ids: list[int] = []
        slots: list[int] = []
        positions: list[int] = []
        rope_lengths: list[int] = []
        logits_indices: list[int] = []
        for sequence in sequences:
            new_positions = range(sequence.start, sequence.end)
            token_ids += sequence.token_ids
            slots += [sequence.slot] * len(new_positions)
            positions += new_positions
            rope_lengths += (max(position + 1, sequence.prompt_length) for position in new_positions)
            logits_indices += range(len(token_ids) - sequence.num_logits, len(token_ids))
        counts = len(token_ids), len(logits_indices)
        if dummy_slot is not None:
            padding = self._key.num_tokens - len(token_ids)
            token_ids += [0] * padding
            slots += [dummy_slot] * padding
            positions += [0] * padding
            rope_lengths += [1] * padding
        for index, values in enumerate((token_ids, slots, positions, rope_lengths)):
            self._host_view[index * self._stride :][: len(values)] = array("i", values)
        logits_indices += [0] * (self._key.num_logits - len(logits_indices))  # The last layer computes these too.
        self._host_view[4 * self._stride :] = array("i", logits_indices)
        if self._device is not self._host:
            self._device.copy_(self._host, non_blocking=True)  # The driver takes its own copy of unpinned memory.
            self._host_spans = _spans(sequences) if dummy_slot is None else ()
        return counts


def _spans(sequences: Sequence[ScheduledSequence]) -> tuple[SequenceSpan, ...]:
    spans = []
    first = 0
    for sequence in sequences:
        tokens = slice(first, first + len(sequence.token_ids))
        spans.append(SequenceSpan(sequence.slot, tokens, range(sequence.start, sequence.end)))
        first = tokens.stop
    return tuple(spans)
