"""Turns away gRPC calls that lack an API key, or the cluster's secret."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from kvrelay.rpc.calls import Context, abort
from kvrelay.rpc.errors import UnauthenticatedError

# Probes carry no key, and reflection only repeats the published protos.
_OPEN = ("/grpc.health.v1.Health/", "/grpc.reflection.")


def authorization_of(metadata: Iterable[Any] | None) -> str | None:
    header = dict(metadata or ()).get("authorization")
    return header if isinstance(header, str) else None


class CallCheck(grpc.aio.ServerInterceptor):
    """Acts on the headers, so a stranger's request is never read, let alone parsed."""

    def __init__(
        self,
        accepts: Callable[[str | None], bool],
        message: str,
        on_refusal: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        self._accepts = accepts
        self._message = message
        self._on_refusal = on_refusal
        self._refusal: Any = grpc.stream_stream_rpc_method_handler(self._refuse)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        allowed = self._accepts(authorization_of(handler_call_details.invocation_metadata))
        if allowed or handler_call_details.method.startswith(_OPEN):
            return await continuation(handler_call_details)
        return self._refusal

    async def _refuse(self, _: object, context: Context) -> None:
        error = UnauthenticatedError(self._message)
        self._on_refusal(error)
        await abort(context, error)
