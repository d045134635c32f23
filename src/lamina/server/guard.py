"""What every request passes before its route: the key, the limits on bodies and on their number, and hanging up."""

import asyncio
import hmac
import re
import time
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lamina.server import limits
from lamina.server.errors import ApiError
from lamina.server.metrics import Metrics
from lamina.server.responses import error_response

OPEN_ROUTE = "/health"
HUNG_UP = 499  # nginx's status for it
ADDRESS_OR_LOCALHOST = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)


class Guard:
    """A route finds the request's `content`, and when it `arrived`, in `request.state`."""

    def __init__(
        self, app: ASGIApp, routes: Collection[str], metrics: Metrics, api_key: str | None, max_requests: int
    ) -> None:
        self._app = app
        self._routes = routes
        self._metrics = metrics
        self._api_key = api_key
        self._max_requests = max_requests
        self._in_flight = 0
        metrics.in_flight.set_function(lambda: self._in_flight)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request.state.arrived = time.perf_counter()
        status = None
        is_complete = False

        async def watched_send(message: Message) -> None:
            nonlocal status, is_complete
            await send(message)
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            self._check_key(request)
            if request.method == "POST":
                await self._post(request, watched_send)
            else:
                await self._app(scope, receive, watched_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = ApiError.of(error)
            if status is None:
                await error_response(refusal)(scope, receive, watched_send)
        route = scope["path"] if scope["path"] in self._routes else "other"
        self._metrics.requests.labels(route, status if is_complete else HUNG_UP).inc()

    def _check_key(self, request: Request) -> None:
        if self._api_key is None or request.scope["path"] == OPEN_ROUTE:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(message, status=401, code="invalid_api_key")

    async def _post(self, request: Request, send: Send) -> None:
        if "origin" in request.headers:
            self._check_web_page(request)
        if self._in_flight >= self._max_requests:
            message = f"the server has {self._max_requests} requests in flight, which is its limit; try again shortly"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._in_flight += 1
        try:
            request.state.content = await _read_body(request)
            await self._until_hang_up(request, send)
        finally:
            self._in_flight -= 1

    def _check_web_page(self, request: Request) -> None:
        """A browser lets any page post a form or plain text to loopback. For JSON it asks first, and is refused,
        unless the page's owner has pointed its own name at this machine, which is DNS rebinding."""
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("a request from a web page must have Content-Type: application/json", status=415)
        if self._api_key is None and not ADDRESS_OR_LOCALHOST.fullmatch(request.headers.get("host", "")):
            raise ApiError("a web page may not use a host name without a key; serve with --api-key", status=403)

    async def _until_hang_up(self, request: Request, send: Send) -> None:
        """After the body, the only message that can come is that the client has gone, or has all of its answer."""
        answering = asyncio.ensure_future(self._app(request.scope, request.receive, send))
        gone = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([answering, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            gone.cancel()
        if answering.done():
            answering.result()


async def _read_body(request: Request) -> bytes:
    too_large = f"the body is over the limit of {limits.MAX_BODY_BYTES:,} bytes; send less in one request"
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise ApiError(too_large, status=413)
    content = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for part in request.stream():
                content += part
                if len(content) > limits.MAX_BODY_BYTES:
                    raise ApiError(too_large, status=413)
    except TimeoutError:
        raise ApiError(f"the body did not come within {limits.BODY_SECONDS:g} s; send it again", status=408) from None
    return bytes(content)
