"""Which sequence gets which row, and how prompts are cut into steps. There are no tensors here."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Protocol

from lamina.engine.sequence import Sequence


class RowMemory(Protocol):
    def reusable(self, row: int, sequence: Sequence) -> int: ...

    def held(self, row: int) -> int: ...


class Scheduler:
    """Keeps up to `width` sequences running; the rest wait, and take a row as soon as one is free."""

    def __init__(self, sequences: Iterable[Sequence], width: int, owners: MutableMapping[int, object]) -> None:
        self.waiting = deque(sequences)
        self.running: dict[int, Sequence] = {}  # by row
        self._width, self._owners = width, owners

    @property
    def done(self) -> bool:
        return not self.waiting and not self.running

    def admit(self, rows: int, memory: RowMemory) -> dict[int, int]:
        """Fills free rows. Returns those, each with the length of the prefix that its sequence can keep."""
        for row in [row for row, sequence in self.running.items() if self._owners.get(row) is not sequence]:
            self.waiting.appendleft(self.running.pop(row))  # Another call took it between two steps.
        arrivals = [self.waiting.popleft() for _ in range(min(len(self.waiting), self._width - len(self.running)))]
        if not arrivals:
            return {}
        free = [row for row in range(rows) if row not in self._owners]
        free += [row for row in self._owners if row not in self.running][: max(0, len(arrivals) - len(free))]
        # Longest match first; among equals, in order of arrival, overwriting as little as possible.
        pairs = sorted(
            (-memory.reusable(row, sequence), index, memory.held(row), row)
            for index, sequence in enumerate(arrivals)
            for row in free
        )
        placed: dict[int, int] = {}
        kept: dict[int, int] = {}
        for match, index, _, row in pairs:
            if index not in placed and row not in kept:
                placed[index], kept[row] = row, -match
        for index, sequence in enumerate(arrivals):
            self.running[placed[index]] = self._owners[placed[index]] = sequence
        return kept

    def release(self, row: int) -> None:
        if self._owners.get(row) is self.running.pop(row):
            del self._owners[row]


def prefill_steps(
    pending: Mapping[int, range], tokens: int, chunk: int | None = None, groups: int = 1
) -> Iterator[dict[int, range]]:
    """Cuts each row's pending positions into steps of `tokens`: at most `chunk` of a row, and one group of rows."""
    rows = list(pending)
    for parts_left in range(min(groups, len(rows)), 0, -1):
        size = -(-len(rows) // parts_left)
        left, rows = {row: pending[row] for row in rows[:size]}, rows[size:]
        while left:
            step, room = {}, max(chunk or 0, tokens)
            for row, positions in left.items():
                if not room or (chunk and room < len(positions[:chunk])):
                    break
                step[row] = positions[: chunk or room]
                room -= len(step[row])
            left = {row: rest for row, positions in left.items() if (rest := positions[len(step.get(row, ())) :])}
            yield step


def common_prefix(a: list[int] | str, b: list[int] | str) -> int:
    low, high = 0, min(len(a), len(b))
    if not high or a[0] != b[0]:
        return 0
    while low < high:  # Comparing slices is far quicker than a Python loop over tokens.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
