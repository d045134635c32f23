"""Streams completions from any OpenAI-compatible server."""

import json
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

import aiohttp
import numpy as np

from lamina.bench.serving.client import Answer, Client, RequestError
from lamina.bench.serving.endpoint import Endpoint
from lamina.bench.serving.sse import Event, read_events
from lamina.bench.serving.words import WORDS
from lamina.errors import first_line

CONNECT_SECONDS = 10
MAX_ERROR_BYTES = 2**16
MAX_MESSAGE_LENGTH = 300
OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls")  # of a chat's delta
BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class HttpClient(Client):
    def __init__(self, endpoint: Endpoint, model: str, ignore_eos: bool) -> None:
        super().__init__(
            settings={"model": model, "url": endpoint.url, "ignore_eos": ignore_eos},
            machine={},
            vocab_size=len(WORDS),
            prompt_generator=np.random.default_rng(),  # Unseeded: the server's cache outlives this process.
        )
        self._endpoint = endpoint
        self._body = {"model": model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        if ignore_eos:
            self._body["ignore_eos"] = True

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Each request has a connection of its own: reusing one that the server is just closing would fail."""
        _allow_many_sockets()
        authorization = self._endpoint.authorization
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            headers={"Authorization": authorization} if authorization else None,
            skip_auto_headers=["Accept-Encoding"],  # A proxy that compresses would hold tokens back.
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
        ) as self._session:
            yield

    def encode(self, tokens: list[int]) -> dict[str, Any]:
        text = " ".join(WORDS[token] for token in tokens)
        if self._endpoint.is_chat:
            return {"messages": [{"role": "user", "content": text}]}
        return {"prompt": text}

    async def send(self, prompt: dict[str, Any], output_length: int) -> Answer:
        body = self._body | prompt | {"max_tokens": output_length}
        try:
            response = await self._session.post(self._endpoint.url_with_query, json=body, allow_redirects=False)
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            remedy = "check --url, and that the server is up"
            raise RequestError("connection", self._quote(first_line(error)), remedy) from None
        async with response:
            if response.status != HTTPStatus.OK:
                raise await self._status_error(response)
            try:
                return await self._read_answer(response)
            except (aiohttp.ClientError, OSError):
                raise RequestError("cut short", "the connection broke in the middle of the answer") from None

    def explain(self, error: RequestError) -> str:
        return f"a request to {self._endpoint.url} failed ({error.cause}): {super().explain(error)}"

    async def _read_answer(self, response: aiohttp.ClientResponse) -> Answer:
        answer = Answer()
        is_stream = response.content_type == "text/event-stream"
        is_finished = False
        async for event in read_events(response.content.iter_any()):
            is_stream = True
            if event.data.strip() == "[DONE]":
                is_finished = True
                break
            try:
                is_finished |= self._add_event(answer, event)
            except (ValueError, TypeError, AttributeError, RecursionError):
                raise RequestError("bad stream", f"this is no completion chunk: {self._quote(event.data)}") from None
        if not is_stream:
            message = f"the answer is {self._quote(response.content_type)}, and not a stream of events"
            raise RequestError("bad stream", message, "check --url, and that the server can stream", is_refusal=True)
        if not is_finished:
            raise RequestError("cut short", "the stream ended with no finish reason and no [DONE]")
        if not answer.chunk_times:
            if not answer.output_tokens:
                raise RequestError("empty answer", "the stream held no token")
            # Special tokens have no text, so only the answer's end shows that they came.
            answer.end_time = answer.end_time or time.perf_counter()
            answer.chunk_times.append(answer.end_time)
        return answer

    def _add_event(self, answer: Answer, event: Event) -> bool:
        """Returns whether the event has a finish reason."""
        now = time.perf_counter()
        if event.name == "error":
            raise RequestError("error event", self._quote(_error_message(event.data)))
        if event.name not in ("", "message") or not event.data.strip():  # such as a ping
            return False
        chunk = json.loads(event.data)
        choice: dict[str, Any] = next(iter(chunk.get("choices") or ()), {})
        finish_reason = choice.get("finish_reason")
        if chunk.get("error") or chunk.get("object") == "error" or finish_reason in ("error", "abort"):
            raise RequestError("error event", self._quote(_error_message(event.data)))
        delta = choice.get("delta") or {}
        has_output = choice.get("text") or any(delta.get(name) for name in OUTPUT_FIELDS)
        if has_output:
            answer.chunk_times.append(now)
        if has_output or finish_reason:
            answer.end_time = now
        if usage := chunk.get("usage"):
            answer.input_tokens = _count(usage.get("prompt_tokens"))
            answer.output_tokens = _count(usage.get("completion_tokens"))
            answer.cached_tokens = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        return bool(finish_reason)

    async def _status_error(self, response: aiohttp.ClientResponse) -> RequestError:
        body = b""
        with suppress(aiohttp.ClientError, OSError):  # The status says enough.
            while block := await response.content.read(MAX_ERROR_BYTES - len(body)):
                body += block
        status = response.status
        message = _error_message(body.decode(errors="replace")) or response.reason or "no message"
        is_refusal = status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in BUSY_STATUSES
        return RequestError(f"HTTP {status}", self._quote(message), self._remedy(status, message), is_refusal)

    def _remedy(self, status: int, message: str) -> str:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return "give the server's key with --api-key or LAMINA_API_KEY"
        if "ignore_eos" in message and "ignore_eos" in self._body:
            return "leave that field out with --no-ignore-eos"
        if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            return "redirects are not followed, so give the final address as --url"
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            other_path = "/v1/completions" if self._endpoint.is_chat else "/v1/chat/completions"
            return f"check the model's name, or end --url in {other_path}"
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in BUSY_STATUSES:
            return "see the server's log"
        return "check the model's name and the lengths"

    def _quote(self, text: str) -> str:
        """A server's words, short and without secrets."""
        words = self._endpoint.redact(text).encode(errors="replace").decode().split()  # JSON allows lone surrogates.
        return " ".join(words)[:MAX_MESSAGE_LENGTH]


def _error_message(text: str) -> str:
    """From OpenAI's error object or FastAPI's, or else the whole text."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return text
    for key in ("error", "detail", "message"):
        if isinstance(content, dict) and content.get(key):
            content = content[key]
    return content if isinstance(content, str) else text


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 open files would fail requests that the server never saw."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
