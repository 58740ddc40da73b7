"""The first span of an HTTP request."""

from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.rpc.tracing import TRACEPARENT_KEY, server_span


class Traced:
    """ASGI middleware. It traces a POST to a fixed route, since any other path is a user's text.

    That also leaves out probes and scrapes.
    """

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        fixed = (r for r in routes if isinstance(r, Route) and not r.param_convertors)
        self._paths = {route.path for route in fixed if "POST" in (route.methods or ())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if path not in self._paths or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return

        finished = False

        async def send_watched(message: Message) -> None:
            nonlocal finished
            if message["type"] == "http.response.start":
                span.set_standard({"http.response.status_code": message["status"]})
            else:
                finished = not message.get("more_body")
            await send(message)

        with server_span(f"POST {path}", Headers(scope=scope).get(TRACEPARENT_KEY)) as span:
            span.set_standard({"http.request.method": "POST", "http.route": path})
            await self._app(scope, receive, send_watched)
            if not finished:
                span.set(cancelled=True)
