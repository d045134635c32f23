"""The least bytes and FLOPs that a step needs, for the roofline. Each layer counts its own."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from lamina.cache import CacheLayout


@dataclass(frozen=True)
class Work:
    """One step."""

    sequences: Sequence[range]  # the positions that each has in the step
    experts_hit: Mapping[nn.Module, float] = field(default_factory=dict)  # by router; otherwise routing is even
    data_parallel_size: int = 1  # The experts get this many ranks' tokens.

    @cached_property
    def tokens(self) -> int:
        return self.total(len)

    @cached_property
    def _distinct(self) -> Counter[range]:
        return Counter(self.sequences)

    def total(self, amount: Callable[[range], int]) -> int:
        """Sums over the sequences. A benchmark's are all alike, so each distinct one is worked out once."""
        return sum(count * amount(positions) for positions, count in self._distinct.items())

    def last_tokens(self) -> "Work":
        """What the LM head gets."""
        return Work([positions[-1:] for positions in self.sequences])


@dataclass(frozen=True)
class Cost:
    bytes: int = 0  # of weights and cache; activations are taken to stay in the processor's caches
    flops: int = 0  # of matmuls, at two per multiply-add

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.flops + other.flops)


class Layer(nn.Module):
    def own_cost(self, work: Work) -> Cost:
        """Without the layers inside it."""
        return Cost()


def cost_of(module: nn.Module, work: Work) -> Cost:
    return sum((layer.own_cost(work) for layer in module.modules() if isinstance(layer, Layer)), Cost())


def cache_cost(work: Work, layout: CacheLayout) -> Cost:
    return Cost(work.total(layout.bytes_touched))
