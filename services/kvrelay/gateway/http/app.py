"""The routes."""

import asyncio
import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kvrelay.core import request as core
from kvrelay.core.errors import shorten
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.chat import ChatBody, ChatShape
from kvrelay.gateway.http.completions import CompletionBody, CompletionShape
from kvrelay.gateway.http.errors import Failure, json_response
from kvrelay.gateway.http.exchange import Exchange
from kvrelay.gateway.http.guard import Guard
from kvrelay.gateway.http.replies import Json, Reply, Shape
from kvrelay.gateway.http.uploads import Uploads
from kvrelay.gateway.keys import ApiKeys

Body = ChatBody | CompletionBody

# A larger body is parsed on a thread, so that the streams beside it keep flowing.
_PARSE_INLINE_BYTES = 1 << 16


def build_app(gateway: Gateway, keys: ApiKeys) -> FastAPI:
    routes = _Routes(gateway)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, keys=keys)
    app.exception_handler(HTTPException)(_no_such_route)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.get("/metrics")(routes.metrics)
    return app


class _Routes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._uploads = Uploads(gateway.settings.unread_seconds)
        self._started = int(time.time())

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatShape)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionShape)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._model()]})

    async def model(self) -> Response:
        """Any name stands for the one model that is loaded."""
        return json_response(self._model())

    async def health(self) -> Response:
        ready = self._gateway.ready
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    async def metrics(self) -> Response:
        text = generate_latest(self._gateway.metrics.registry)
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})

    async def _generate(
        self, request: Request, kind: type[Body], shape: Callable[[], Shape]
    ) -> Response:
        async with self._uploads.read(request) as raw:
            if len(raw) <= _PARSE_INLINE_BYTES:
                body, requests = _parse(kind, raw)
            else:
                body, requests = await asyncio.to_thread(_parse, kind, raw)
        return Exchange(
            self._gateway,
            requests,
            Reply(shape, requests, self._gateway.bundle.model),
            stream=body.stream,
            include_usage=body.stream_options.include_usage,
        )

    def _model(self) -> Json:
        name = self._gateway.bundle.model
        return {"id": name, "object": "model", "created": self._started, "owned_by": "kvrelay"}


def _parse(kind: type[Body], raw: bytearray) -> tuple[Body, list[core.Request]]:
    body = kind.from_json(raw)
    return body, body.requests()


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"there is no {request.method} {shorten(request.scope['path'])}; this server has POST "
        f"/v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics"
    )
    response = Failure(error.status_code, "invalid_request_error", "no_route", message).response()
    response.headers.update(error.headers or {})
    return response
