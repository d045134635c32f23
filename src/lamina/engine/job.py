"""A call as a server needs it: checked before it runs, and with the tokens of all its texts as they come."""

from typing import Self

from lamina.engine.completion import Delta
from lamina.engine.pacer import Pacer
from lamina.engine.request import Call, Output
from lamina.engine.worker import Worker

TOKENS_AHEAD = 64  # More than a `Stream`'s: a server's event loop has many readers to get round to.


class Job:
    """`async for` starts it, and yields lists of the deltas that have come: one for each token if it is streamed, and
    otherwise one for each text. `close` cancels it; so do leaving a `with` block and dropping the last reference."""

    def __init__(self, worker: Worker, call: Call) -> None:
        self._worker = worker
        self._call = call
        self._pacer = Pacer(worker, call, TOKENS_AHEAD) if call.is_streamed else None
        self._unfinished = call.num_requests
        self._has_started = False
        worker.watch(call, self)

    def close(self) -> None:
        if self._unfinished:
            self._unfinished = 0
            self._worker.cancel(self._call)
            self._call.send(Output(0, None, is_last=True))  # Another task may be waiting for a delta.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        try:
            outputs = await self._receive() if self._unfinished else []
        except BaseException:
            self.close()
            raise
        if not self._unfinished:
            raise StopAsyncIteration
        self._unfinished -= sum(output.is_last for output in outputs)
        if not self._pacer:
            return [Delta.whole(output.request_index, output.value[0]) for output in outputs]
        for output in outputs:
            self._pacer.note(output.value)
        return [output.value for output in outputs]

    async def _receive(self) -> list[Output]:
        with self._worker.turn():
            if self._pacer:
                self._pacer.move_on()
            if not self._has_started:
                self._has_started = True
                self._worker.submit(self._call)
        outputs = [await self._worker.receive_async(self._call)]
        return outputs + [self._worker.receive(self._call) for _ in range(self._call.outputs.qsize())]
