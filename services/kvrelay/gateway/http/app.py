"""The HTTP application: each API's routes, and the two that belong to none."""

import logging
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from kvrelay.core.errors import shorten
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.anthropic.routes import AnthropicRoutes
from kvrelay.gateway.http.bodies import Bodies
from kvrelay.gateway.http.errors import Failure, json_response
from kvrelay.gateway.http.guard import ID_HEADERS, Guard, refusal
from kvrelay.gateway.http.openai.routes import OpenAiRoutes
from kvrelay.gateway.http.pdfs import Pdfs
from kvrelay.gateway.http.responses.routes import ResponsesRoutes
from kvrelay.gateway.http.tokens.routes import TokenRoutes
from kvrelay.gateway.http.tracing import Traced
from kvrelay.gateway.http.uploads import Uploads
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.metrics import GatewayMetrics
from kvrelay.gateway.parsing import Parsers

log = logging.getLogger(__name__)


def build_app(gateway: Gateway, keys: ApiKeys) -> FastAPI:
    # FastAPI's own telemetry would export paths, queries and the messages of exceptions.
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "operation_spans": False},
    )
    app.add_middleware(Guard, keys=keys, settings=gateway.settings, metrics=gateway.metrics)
    app.add_middleware(Traced, routes=app.routes)  # built at the first request, with every route
    if gateway.settings.cors_origins:
        # Outside the guard: a preflight has no key, and a page must be able to read an error.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=gateway.settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=[*ID_HEADERS, "retry-after"],
        )
    app.exception_handler(HTTPException)(partial(_no_such_route, gateway.metrics))
    parsers = Parsers(__name__, warm=gateway.prompter.accepts_images)
    bodies = Bodies(Uploads(gateway.settings.unread_seconds), parsers)
    pdfs = Pdfs(gateway)
    for routes in OpenAiRoutes, ResponsesRoutes, AnthropicRoutes, TokenRoutes:
        routes(gateway, bodies, pdfs).add_to(app)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        ready = gateway.ready
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(gateway.metrics.registry)
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})

    return app


async def _no_such_route(
    metrics: GatewayMetrics, request: Request, error: HTTPException
) -> Response:
    metrics.refusals.labels("no_route").inc()
    log.info("HTTP %d: no such route", error.status_code)
    path = request.scope["path"]
    message = f"there is no {request.method} {shorten(path)}; this server has {_list(request.app)}"
    failure = Failure(error.status_code, "invalid_request_error", "no_route", message)
    response = refusal(path, failure)
    response.headers.update(error.headers or {})
    return response


def _list(app: FastAPI) -> str:
    served = (r for r in app.routes if isinstance(r, Route) and r.include_in_schema)
    routes = [r for r in served if not r.param_convertors]
    return "; and ".join(
        f"{method} {', '.join(r.path for r in routes if method in (r.methods or ()))}"
        for method in ("POST", "GET")
    )
