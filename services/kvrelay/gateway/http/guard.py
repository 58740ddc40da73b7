"""What every HTTP request passes first: it gets an id and a caller, and its key is checked."""

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.gateway.http.errors import report
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.metrics import GatewayMetrics
from kvrelay.rpc.callers import caller_scope
from kvrelay.rpc.errors import UnauthenticatedError
from kvrelay.rpc.logs import REQUEST_ID_KEY, request_scope


class Guard:
    """ASGI middleware. It also gives whatever a route raises the shape of an OpenAI error."""

    def __init__(self, app: ASGIApp, keys: ApiKeys, metrics: GatewayMetrics) -> None:
        self._app = app
        self._keys = keys
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, started = Headers(scope=scope), False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                tagged = [*message["headers"], (REQUEST_ID_KEY.encode(), name.encode())]
                message = {**message, "headers": tagged}
            await send(message)

        with request_scope(headers.get(REQUEST_ID_KEY)) as name, caller_scope(scope["client"]):
            try:
                self._check_key(scope["path"], headers)
                await self._app(scope, receive, send_with_id)
            except ClientDisconnect:
                return
            except Exception as error:
                if started:
                    raise
                self._metrics.count_failure(error)
                await report(error).response()(scope, receive, send_with_id)

    def _check_key(self, path: str, headers: Headers) -> None:
        # Load balancers and Kubernetes probe without a key.
        if path != "/health" and not self._keys.accepts(headers.get("authorization")):
            raise UnauthenticatedError(
                "the API key is missing or wrong; send the header Authorization: Bearer KEY"
            )
