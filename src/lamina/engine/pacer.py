"""Keeps a streamed call a bounded number of tokens ahead of its reader."""

from lamina.engine.completion import Delta
from lamina.engine.request import Call
from lamina.engine.worker import Worker

GROWTH_PER_PREEMPTION = 4  # Resuming may cost a prefill, so a request that has lost its slot runs further ahead.


class Pacer:
    """Beyond `tokens_ahead` a request pauses, and is the first to lose its slot."""

    def __init__(self, worker: Worker, call: Call, tokens_ahead: int) -> None:
        self._worker = worker
        self._call = call
        self._tokens_ahead = tokens_ahead
        self._requests = list(call.waiting)
        self._read = [request.prompt_length for request in self._requests]
        self._allowed = self._read[:]
        self._due = set(range(len(self._requests)))  # They have used up half of what they were allowed.

    def note(self, delta: Delta) -> None:
        index = delta.index
        self._read[index] += len(delta.token_ids)
        if self._allowed[index] - self._read[index] <= self._tokens_ahead // 2:
            self._due.add(index)

    def move_on(self) -> None:
        """When the reader asks for more, and before the call is submitted."""
        if not self._due:
            return
        for index in self._due:
            ahead = self._tokens_ahead * GROWTH_PER_PREEMPTION ** self._requests[index].num_preemptions
            self._allowed[index] = self._read[index] + ahead
        self._worker.allow(self._call, {self._requests[index]: self._allowed[index] for index in self._due})
        self._due = set()
