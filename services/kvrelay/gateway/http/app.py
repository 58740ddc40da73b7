"""The HTTP application: each API's routes, and the two that belong to none."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kvrelay.core.errors import shorten
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.errors import Failure, json_response
from kvrelay.gateway.http.guard import Guard
from kvrelay.gateway.http.openai.routes import OpenAiRoutes
from kvrelay.gateway.http.uploads import Uploads
from kvrelay.gateway.keys import ApiKeys


def build_app(gateway: Gateway, keys: ApiKeys) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, keys=keys)
    app.exception_handler(HTTPException)(_no_such_route)
    OpenAiRoutes(gateway, Uploads(gateway.settings.unread_seconds)).add_to(app)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        ready = gateway.ready
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(gateway.metrics.registry)
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})

    return app


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"there is no {request.method} {shorten(request.scope['path'])}; this server has POST "
        f"/v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics"
    )
    response = Failure(error.status_code, "invalid_request_error", "no_route", message).response()
    response.headers.update(error.headers or {})
    return response
