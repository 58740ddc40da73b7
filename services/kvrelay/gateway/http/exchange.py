"""Sends one reply, and stops the work on it as soon as the client hangs up."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Sequence

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from kvrelay.core.request import Request
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.answers import open_answers
from kvrelay.gateway.http.errors import json_response, report
from kvrelay.gateway.http.replies import Json, Reply

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Otherwise nginx holds the events back until the answer ends.
    (b"x-accel-buffering", b"no"),
]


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
        *,
        stream: bool,
        include_usage: bool,
    ) -> None:
        super().__init__()
        self._gateway = gateway
        self._requests = requests
        self._reply = reply
        self._stream = stream
        self._include_usage = include_usage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._respond(scope, receive, send))
        hang_up = asyncio.create_task(_wait_for_hang_up(receive))
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            hang_up.cancel()
            await asyncio.wait([work, hang_up])
        if not work.cancelled():
            work.result()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with open_answers(self._gateway, self._requests) as answers:
                if self._stream:
                    chunks = self._reply.chunks(answers, include_usage=self._include_usage)
                    await self._send_stream(chunks, send)
                    return
                response = json_response(await self._reply.whole(answers))
        except Exception as error:
            response = report(error).response()
        await response(scope, receive, send)

    async def _send_stream(self, chunks: AsyncIterator[Json], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for data in _event_data(chunks):
                async with asyncio.timeout(self._gateway.settings.unread_seconds):
                    await send(_body(f"data: {data}\n\n"))
            await send({**_body(""), "more_body": False})
        except OSError:
            # Left unfinished, the response is cut off, which no client takes for a whole answer.
            log.info("the HTTP client stopped reading")


async def _event_data(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    """A stream that fails ends with an error object in place of [DONE], and the SDKs raise it."""
    try:
        async for chunk in chunks:
            # ASCII, because some clients split lines at U+2028 and its like.
            yield json.dumps(chunk, separators=(",", ":"))
    except Exception as error:
        yield json.dumps(report(error).body())
    else:
        yield "[DONE]"


def _body(text: str) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
