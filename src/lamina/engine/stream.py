"""The text of one request as it is generated."""

from collections.abc import Callable, Generator
from typing import Any, Literal, Self

from lamina.engine.completion import Completion, FinishReason, TokenLogprob
from lamina.engine.pacer import Pacer
from lamina.engine.request import Call, Output
from lamina.engine.worker import Worker

TOKENS_AHEAD = 16


class Stream(Generator[str, None, None]):
    """Yields pieces of text, to `for` or to `async for`. It starts at the first piece that is asked for.

    `close`, from any thread, cancels it; so do leaving a `with` block and dropping the last reference.
    """

    def __init__(self, worker: Worker, call: Call, submit: Callable[[Call], None]) -> None:
        self._worker = worker
        self._call = call
        self._submit: Callable[[Call], None] | None = submit
        self._request = call.waiting[0]
        worker.watch(call, self)
        self._pacer = Pacer(worker, call, TOKENS_AHEAD)
        self.prompt_tokens = self._request.prompt_length
        # So far:
        self.text = ""
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        # At the end:
        self.finish_reason: FinishReason | Literal["cancelled"] | None = None
        self.completion: Completion | None = None

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def cached_tokens(self) -> int:
        return self._request.cached_tokens or 0

    def send(self, value: None) -> str:
        try:
            while not self.finish_reason:
                with self._worker.turn():
                    self._ask()
                    piece = self._take(self._worker.receive(self._call))
                if piece:
                    return piece
        except StopIteration as error:  # It would pass for the end of the text.
            self.close()
            raise RuntimeError("a logits_processor raised StopIteration") from error
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def throw(self, kind: Any, value: Any = None, traceback: Any = None) -> str:
        self.close()
        raise value or kind

    def close(self) -> None:
        if self.finish_reason:
            return
        self.finish_reason = "cancelled"
        if not self._submit:
            self._worker.cancel(self._call)
            self._call.send(Output(0, None, is_last=True))  # Another thread may be waiting for a piece.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            while not self.finish_reason:
                with self._worker.turn():
                    self._ask()
                if piece := self._take(await self._worker.receive_async(self._call)):
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self) -> None:
        self._pacer.move_on()
        submit = self._submit
        self._submit = None
        if submit:
            submit(self._call)

    def _take(self, output: Output) -> str:
        if self.finish_reason:  # It was closed meanwhile, perhaps even before it was submitted.
            self._worker.cancel(self._call)
            return ""
        delta = output.value
        self._pacer.note(delta)
        self.token_ids += delta.token_ids
        self.text += delta.text
        self.logprobs += delta.logprobs or []
        if delta.completion:
            self.completion = delta.completion
            self.finish_reason = delta.completion.finish_reason
        return delta.text
