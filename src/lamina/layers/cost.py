"""What a step must do at the least. Each layer counts its own part."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from lamina.cache import CacheLayout


@dataclass(frozen=True)
class Work:
    runs: Sequence[range]  # each row's positions in the step
    experts_hit: Mapping[nn.Module, float] = field(default_factory=dict)  # by router; otherwise routing is even
    data_parallel: int = 1  # The experts get this many ranks' tokens.

    @cached_property
    def tokens(self) -> int:
        return self.total(len)

    @cached_property
    def _counts(self) -> Counter[range]:
        return Counter(self.runs)

    def total(self, amount: Callable[[range], int]) -> int:
        """Over the rows, of which a benchmark's are all alike."""
        return sum(rows * amount(run) for run, rows in self._counts.items())


@dataclass(frozen=True)
class Cost:
    bytes: int = 0  # of weights and cache; activations are taken to stay in the CPU's caches
    flops: int = 0  # of matrix products, at two per multiply-add

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.flops + other.flops)


class Layer(nn.Module):
    def own_cost(self, work: Work) -> Cost:
        """Apart from the layers inside it."""
        return Cost()


def cost_of(module: nn.Module, work: Work) -> Cost:
    return sum((layer.own_cost(work) for layer in module.modules() if isinstance(layer, Layer)), Cost())


def cache_cost(work: Work, layout: CacheLayout) -> Cost:
    return Cost(work.total(layout.bytes_touched))
