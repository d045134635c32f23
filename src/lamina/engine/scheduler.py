"""Which request gets which slot, and how prompts are cut into chunks. There are no tensors here."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Protocol

from lamina.engine.request import Request
from lamina.utils.numbers import ceil_div


class SlotContents(Protocol):
    def reusable_prefix(self, slot: int, request: Request) -> int: ...

    def num_computed_tokens(self, slot: int) -> int: ...


class Scheduler:
    """Keeps up to `max_running` requests running. The rest wait, and take a slot as soon as one is free."""

    def __init__(self, requests: Iterable[Request], max_running: int, owners: MutableMapping[int, object]) -> None:
        """`owners` is shared with the engine's other calls."""
        self.waiting = deque(requests)
        self.running: dict[int, Request] = {}  # by slot
        self._max_running = max_running
        self._owners = owners

    @property
    def is_done(self) -> bool:
        return not self.waiting and not self.running

    def admit(self, num_slots: int, contents: SlotContents) -> dict[int, int]:
        """Fills free slots. Returns those, each with the length of the prefix that its request can keep."""
        preempted = [slot for slot, request in self.running.items() if self._owners.get(slot) is not request]
        for slot in preempted:  # Another call took it between two steps.
            self.waiting.appendleft(self.running.pop(slot))
        count = min(len(self.waiting), self._max_running - len(self.running))
        arrivals = [self.waiting.popleft() for _ in range(count)]
        if not arrivals:
            return {}
        free = [slot for slot in range(num_slots) if slot not in self._owners]
        of_other_calls = [slot for slot in self._owners if slot not in self.running]
        free += of_other_calls[: max(0, count - len(free))]
        # Longest prefix first; among equals, in order of arrival, overwriting as little as possible.
        candidates = sorted(
            (-contents.reusable_prefix(slot, request), index, contents.num_computed_tokens(slot), slot)
            for index, request in enumerate(arrivals)
            for slot in free
        )
        slots: dict[int, int] = {}  # by arrival
        prefixes: dict[int, int] = {}  # by slot
        for negated_prefix, index, _, slot in candidates:
            if index not in slots and slot not in prefixes:
                slots[index] = slot
                prefixes[slot] = -negated_prefix
        for index, request in enumerate(arrivals):
            self.running[slots[index]] = request
            self._owners[slots[index]] = request
        return prefixes

    def release(self, slot: int) -> None:
        if self._owners.get(slot) is self.running.pop(slot):
            del self._owners[slot]


def chunk_prefill(
    pending: Mapping[int, range], token_budget: int, chunk_size: int | None = None, sub_batches: int = 1
) -> Iterator[dict[int, range]]:
    """Cuts each slot's pending positions into steps: at most `chunk_size` of a slot, and of one sub-batch of slots."""
    slots = list(pending)
    for sub_batches_left in range(min(sub_batches, len(slots)), 0, -1):
        size = ceil_div(len(slots), sub_batches_left)
        remaining = {slot: pending[slot] for slot in slots[:size]}
        slots = slots[size:]
        while remaining:
            step = _fill_step(remaining, max(chunk_size or 0, token_budget), chunk_size)
            for slot, taken in step.items():
                remaining[slot] = remaining[slot][len(taken) :]
            remaining = {slot: positions for slot, positions in remaining.items() if positions}
            yield step


def _fill_step(remaining: Mapping[int, range], budget: int, chunk_size: int | None) -> dict[int, range]:
    step = {}
    for slot, positions in remaining.items():
        taken = positions[: chunk_size or budget]
        if not budget or len(taken) > budget:  # A chunk of a given size is never split.
            break
        step[slot] = taken
        budget -= len(taken)
    return step


def common_prefix_length(a: list[int] | str, b: list[int] | str) -> int:
    low = 0
    high = min(len(a), len(b))
    if not high or a[0] != b[0]:
        return 0
    while low < high:  # A binary search: comparing slices is far quicker than a Python loop over tokens.
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
