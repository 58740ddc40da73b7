"""Turns away gRPC calls that have no valid API key."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from kvrelay.gateway.keys import ApiKeys
from kvrelay.rpc.calls import Context, abort
from kvrelay.rpc.errors import UnauthenticatedError

# Probes carry no key, and reflection only repeats the published protos.
_OPEN = ("/grpc.health.v1.Health/", "/grpc.reflection.")


class KeyCheck(grpc.aio.ServerInterceptor):
    """Acts on the headers, so a stranger's request is never read, let alone parsed."""

    def __init__(self, keys: ApiKeys, on_refusal: Callable[[Exception], None]) -> None:
        self._keys = keys
        self._on_refusal = on_refusal
        self._refusal: Any = grpc.stream_stream_rpc_method_handler(self._refuse)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        header = dict(handler_call_details.invocation_metadata or ()).get("authorization")
        allowed = self._keys.accepts(header if isinstance(header, str) else None)
        if allowed or handler_call_details.method.startswith(_OPEN):
            return await continuation(handler_call_details)
        return self._refusal

    async def _refuse(self, _: object, context: Context) -> None:
        message = "a valid API key is needed, as the metadata `authorization: Bearer KEY`"
        error = UnauthenticatedError(message)
        self._on_refusal(error)
        await abort(context, error)
