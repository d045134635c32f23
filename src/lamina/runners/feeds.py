"""From lists of tokens to a step's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lamina.ops import AttentionOptions, Step


@dataclass(frozen=True)
class Feed:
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
class StepShape:
    """Upper bounds on a step. Steps of one shape share a recording."""

    tokens: int
    longest_run: int
    outputs: int
    options: AttentionOptions
    width: int = 0  # the longest row, where shapes are static
    in_float32: bool = False  # Products keep float32 inputs however many rows they have, as a single row's do.

    @classmethod
    def exact(cls, feeds: Sequence[Feed], options: AttentionOptions) -> "StepShape":
        counts = [len(feed.token_ids) for feed in feeds]
        return cls(sum(counts), max(counts), sum(feed.outputs for feed in feeds), options)


class StepBuffers:
    """Fixed tensors for the steps of one shape."""

    def __init__(self, shape: StepShape) -> None:
        self._shape = shape
        self._fields = torch.zeros(4, shape.tokens, dtype=torch.int32)
        self.outputs = torch.zeros(shape.outputs, dtype=torch.int32)  # the tokens whose logits are wanted

    def step(self) -> Step:
        token_ids, rows, positions, lengths = self._fields
        return Step(
            token_ids, rows, positions, lengths, self._shape.longest_run, self._shape.options, self._shape.width
        )

    def fill(self, feeds: Sequence[Feed], padded: bool = False) -> tuple[int, int]:
        """Returns how many tokens and outputs are live. Padding repeats the last token, and so changes nothing."""
        token_ids: list[int] = []
        rows: list[int] = []
        positions: list[int] = []
        lengths: list[int] = []
        outputs: list[int] = []
        for feed in feeds:
            token_ids += feed.token_ids
            rows += [feed.row] * len(feed.token_ids)
            positions += range(feed.start, feed.end)
            lengths += (max(position + 1, feed.prompt_length) for position in range(feed.start, feed.end))
            outputs += range(len(token_ids) - feed.outputs, len(token_ids))
        self._fields.numpy()[:, : len(token_ids)] = (token_ids, rows, positions, lengths)
        self.outputs.numpy()[: len(outputs)] = outputs
        if padded:
            self._fields.numpy()[:, len(token_ids) :] = self._fields.numpy()[:, len(token_ids) - 1, None]
        return len(token_ids), len(outputs)
