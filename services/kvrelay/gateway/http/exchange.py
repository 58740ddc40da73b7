"""Sends one reply, and stops the work on it as soon as the client hangs up."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Protocol

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from kvrelay.core.request import Request
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.answers import Events, open_answers
from kvrelay.gateway.http.errors import Failure, report
from kvrelay.gateway.http.hang_ups import until_hang_up

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Otherwise nginx holds the events back until the answer ends.
    (b"x-accel-buffering", b"no"),
]


class Reply(Protocol):
    """How one API writes the events of a request's answers."""

    @property
    def streamed(self) -> bool: ...

    async def whole(self, events: Events) -> bytes:
        """The JSON body."""

    def stream(self, events: Events) -> AsyncIterator[str]:
        """Server-sent events, each with its closing blank line. A fault must be one of them."""


class Exchange(Response):
    """Does its work when it is sent, so that it can still choose its status.

    Starlette's own responses notice a hang-up only between the chunks of a stream, which leaves
    out queueing, prefill and every answer that is not streamed.
    """

    def __init__(
        self,
        gateway: Gateway,
        requests: Sequence[Request],
        reply: Reply,
        error_response: Callable[[Failure], Response] = Failure.response,
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._requests = requests
        self._reply = reply
        self._error_response = error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await until_hang_up(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with open_answers(self._gateway, self._requests) as answers:
                if self._reply.streamed:
                    await self._send_stream(self._reply.stream(answers), send)
                    return
                response = Response(await self._reply.whole(answers), media_type="application/json")
        except Exception as error:
            response = self._error_response(report(error))
        await response(scope, receive, send)

    async def _send_stream(self, events: AsyncIterator[str], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for event in events:
                async with asyncio.timeout(self._gateway.settings.unread_seconds):
                    await send(_body(event))
            await send({**_body(""), "more_body": False})
        except OSError:
            # Left unfinished, the response is cut off, which no client takes for a whole answer.
            log.info("the HTTP client stopped reading")


def _body(text: str) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}
