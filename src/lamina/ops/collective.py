"""How ranks share a model, and the op that adds up their parts."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lamina.distributed.group import ALONE, Group
from lamina.errors import UsageError
from lamina.ops.dispatch import Op
from lamina.ops.matrix import CHUNK
from lamina.ops.tape import Tape


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that split a layer."""

    index: int = 0
    size: int = 1
    group: Group = ALONE  # Where it is smaller, the other ranks are only imagined, to size or time one rank's share.

    def share(self, count: int, what: str) -> range:
        """This rank's equal part."""
        if count % self.size:
            raise self._cannot_split(f"{count} {what}", lambda size: count % size == 0, count)
        return range(count * self.index // self.size, count * (self.index + 1) // self.size)

    def share_heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """With fewer KV heads than ranks, several ranks hold the same one."""

        def works(size: int) -> bool:
            return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)

        if not works(self.size):
            raise self._cannot_split(f"{heads} heads with {kv_heads} KV heads", works, heads)
        first = kv_heads * self.index // self.size
        return self.share(heads, "heads"), range(first, first + max(1, kv_heads // self.size))

    def share_width(self, width: int) -> range:
        """A near-equal part of an MLP, in whole chunks where they are many: quantised weights keep their scales."""
        if width < self.size:
            raise self._cannot_split(f"an MLP of width {width}", lambda _: True, width)
        unit = (
            CHUNK if width % CHUNK == 0 and (width % (CHUNK * self.size) == 0 or width > 16 * CHUNK * self.size) else 1
        )
        start, stop = (width // unit * index // self.size * unit for index in (self.index, self.index + 1))
        return range(start, stop)

    def own_part(self, whole: Tensor | None) -> Tensor | None:
        """What every rank has whole, such as a residual, must enter the sum once."""
        return None if self.index else whole

    def total(self, part: Tensor) -> Tensor:
        return all_reduce(part, self.group) if self.group.size > 1 else part

    def _cannot_split(self, what: str, works: Callable[[int], bool], most: int) -> UsageError:
        sizes = ", ".join(str(size) for size in range(1, min(most, 256) + 1) if works(size))
        return UsageError(f"{self.size} ranks cannot split {what}; use one of {sizes}")


@dataclass(frozen=True)
class Sharding:
    attention: Ranks = Ranks()
    mlp: Ranks = Ranks()
    whole_experts: bool = False  # Each rank holds some of the experts, rather than a part of every one.

    @classmethod
    def over(cls, group: Group, whole_experts: bool) -> "Sharding":
        ranks = Ranks(group.index, group.size, group)
        return cls(ranks, ranks, whole_experts)


@Op
def all_reduce(x: Tensor, group: Group) -> Tensor:
    return group.total(x)


@all_reduce.kernel
def _(tape: Tape, x: Tensor, group: Group) -> Tensor | None:
    return group.mailboxes.add_to(tape, x) if group.mailboxes else None
