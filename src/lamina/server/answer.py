"""Runs a request's job, and makes its response: whole, or as a stream of chunks."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any, ClassVar

from fastapi import Response

from lamina.engine.completion import Delta
from lamina.server.errors import ApiError
from lamina.server.metrics import Metrics
from lamina.server.model import ServedModel
from lamina.server.protocol import GenerationBody
from lamina.server.responses import END_OF_EVENTS, EventStream, event, json_response


class Answer(ABC):
    """Making one checks and tokenizes the request, so that is done off the event loop."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, model: ServedModel, body: GenerationBody, prompts: Any, prompt_tokens: int, options: dict[str, Any]
    ) -> None:
        self._model = model
        self._stream = body.stream
        self._stream_options = body.stream_options
        self._returns_token_ids = body.return_token_ids
        self._n = body.n
        self._id = self.id_prefix + secrets.token_hex(12)
        self._created = int(time.time())
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0
        self._cached_tokens = 0
        self._prepared = time.perf_counter()
        # Without max_tokens an answer may fill the context, as far as that fits in memory.
        config = {"max_length": model.engine.context_length}
        self._job = model.engine.prepare(prompts, config, stream=body.stream, **options)

    @abstractmethod
    def next_choice(self, delta: Delta) -> dict[str, Any] | None:
        """An entry of `choices`. In a stream, None if the delta has added nothing to show."""

    def trimmed(self, delta: Delta) -> Delta:
        return delta

    async def respond(self, metrics: Metrics, arrived: float) -> Response:
        if self._stream:
            return EventStream(self._events(metrics, arrived))
        deltas = []
        with self._job:
            async for some in self._job:
                self._record(some, metrics, arrived)
                deltas += some
        return await asyncio.to_thread(self._whole, deltas)

    def _whole(self, deltas: list[Delta]) -> Response:
        choices = [self._counted_choice(delta) for delta in sorted(deltas, key=lambda delta: delta.index)]
        return json_response(self._response(self.whole_object, choices) | {"usage": self._usage()})

    async def _events(self, metrics: Metrics, arrived: float) -> AsyncGenerator[str, None]:
        try:
            with self._job:
                async for deltas in self._job:
                    self._record(deltas, metrics, arrived)
                    choices = filter(None, map(self._counted_choice, deltas))
                    if events := "".join(self._chunk([choice]) for choice in choices):
                        yield events
        except Exception as error:  # The status has been sent already.
            yield event(ApiError.of(error).body)
            return
        yield (self._chunk([]) if self._stream_options.include_usage else "") + END_OF_EVENTS

    def _chunk(self, choices: list[dict[str, Any]]) -> str:
        chunk = self._response(self.chunk_object, choices)
        if self._stream_options.include_usage:
            has_usage = self._stream_options.continuous_usage_stats or not choices
            chunk["usage"] = self._usage() if has_usage else None
        return event(chunk)

    def _response(self, kind: str, choices: list[Any]) -> dict[str, Any]:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model.name, "choices": choices}

    def _counted_choice(self, delta: Delta) -> dict[str, Any] | None:
        delta = self.trimmed(delta)
        self._completion_tokens += len(delta.token_ids)
        if delta.completion and delta.index % self._n == 0:  # A prompt counts once, however many choices it has.
            self._cached_tokens += delta.completion.cached_tokens
        choice = self.next_choice(delta)
        if choice and self._returns_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _record(self, deltas: list[Delta], metrics: Metrics, arrived: float) -> None:
        metrics.generated_tokens.inc(sum(len(delta.token_ids) for delta in deltas))
        for delta in deltas:
            if delta.completion:
                waited = self._prepared - arrived
                metrics.record_latencies([waited + seconds for seconds in delta.completion.token_times])
