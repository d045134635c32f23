"""The routes."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from lamina.server.chat import ChatAnswer
from lamina.server.completions import CompletionAnswer
from lamina.server.errors import ApiError
from lamina.server.guard import OPEN_ROUTE, Guard
from lamina.server.metrics import Metrics
from lamina.server.model import ServedModel
from lamina.server.protocol import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from lamina.server.responses import error_response, json_response
from lamina.server.tokens import detokenize, tokenize

BodyType = TypeVar("BodyType", bound=Body)
Result = TypeVar("Result")


def create_app(model: ServedModel, api_key: str | None, max_requests: int) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    metrics = Metrics(model.engine)

    async def handle(
        request: Request, kind: type[BodyType], handler: Callable[[ServedModel, BodyType], Result]
    ) -> Result:
        """On another thread: a long prompt or schema must not hold up the streams."""

        def parse_and_handle() -> Result:
            body = kind.parse(request.state.content)
            model.check_name(body.model)
            return handler(model, body)

        return await asyncio.to_thread(parse_and_handle)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        answer = await handle(request, ChatBody, ChatAnswer)
        return await answer.respond(metrics, request.state.arrived)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        answer = await handle(request, CompletionBody, CompletionAnswer)
        return await answer.respond(metrics, request.state.arrived)

    @app.post("/tokenize")
    async def tokens_of_text(request: Request) -> Response:
        return await handle(request, TokenizeBody, tokenize)

    @app.post("/detokenize")
    async def text_of_tokens(request: Request) -> Response:
        return await handle(request, DetokenizeBody, detokenize)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model.card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model.check_name(name)
        return json_response(model.card)

    @app.api_route(OPEN_ROUTE, methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [getattr(route, "path", "") for route in app.routes]

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: Any) -> Response:
        message = f"there is no {request.method} {request.scope['path']:.80}; the routes are {', '.join(routes)}"
        response = error_response(ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    app.add_middleware(Guard, routes, metrics, api_key, max_requests)
    return app
