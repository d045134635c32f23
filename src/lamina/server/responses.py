"""JSON and server-sent events, as they go over the wire."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from lamina.server.errors import ApiError

END_OF_EVENTS = "data: [DONE]\n\n"
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

# ASCII alone: some clients split lines at Unicode's separators.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(content: Any) -> Response:
    return Response(_encode(content), media_type="application/json")


def error_response(error: ApiError) -> Response:
    return Response(_encode(error.body), error.status, ERROR_HEADERS.get(error.status), "application/json")


def event(content: Any) -> str:
    return f"data: {_encode(content)}\n\n"


class EventStream(StreamingResponse):
    """It closes its generator as soon as the request is cancelled, wherever that was waiting."""

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # nginx would hold the events back.
        super().__init__(events, headers=headers, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await self.stream_response(send)
