"""What a back end captures, and what it gives back."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

# A part of a step, such as one layer. A compiler takes each on its own, so that layers that are alike share code.
Stage = Callable[[Tensor], Tensor]


class Graph(Protocol):
    def replay(self, num_tokens: int) -> Tensor:
        """Runs once, on what its inputs hold now. The next replay of any graph may overwrite the result."""


def run_stages(stages: Sequence[Stage], x: Tensor) -> Tensor:
    for stage in stages:
        x = stage(x)
    return x
