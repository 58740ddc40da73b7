"""Closes HTTP connections that have no whole request, when they are too old or too many.

uvicorn times only the silence after a response, and stops at the first byte that follows.
"""

import asyncio
import logging
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.core import limits
from kvrelay.gateway.metrics import GatewayMetrics

log = logging.getLogger(__name__)

# A burst of real clients is accepted before any of it is read, so the newest are left alone.
_SWEEP_SECONDS = 1.0


@dataclass
class _Connection:
    socket: socket.socket
    idle_since: float
    requests: int = 0  # that have arrived whole and are being answered


class Listener(socket.socket):
    """Knows its connections from the moment that they are accepted, before any TLS."""

    def __init__(self, bound: socket.socket) -> None:
        super().__init__(fileno=bound.detach())
        self.connections: dict[tuple[str, int], _Connection] = {}

    def accept(self) -> tuple[socket.socket, Any]:
        accepted, address = super().accept()
        self.connections[address[:2]] = _Connection(accepted, time.monotonic())
        return accepted, address

    def watching(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            connection = self.connections.get(scope["client"])
            await (
                _serve(connection, app, scope, receive, send)
                if connection
                else app(scope, receive, send)
            )

        return watched

    async def keep_closing_idle(self, metrics: GatewayMetrics) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for limit, count in self._close_idle().items():
                metrics.connections_closed.labels(limit).inc(count)
                log.info(
                    "closed %d idle HTTP connections, past the limit on their %s", count, limit
                )

    def _close_idle(self) -> Counter[str]:
        self.connections = {a: c for a, c in self.connections.items() if c.socket.fileno() >= 0}
        idle = [(c.idle_since, a) for a, c in self.connections.items() if not c.requests]
        closed: Counter[str] = Counter()
        now = time.monotonic()
        for newer, (since, address) in enumerate(sorted(idle, reverse=True)):
            too_old = now - since >= limits.MAX_IDLE_SECONDS
            too_many = newer >= limits.MAX_IDLE_HTTP_CONNECTIONS and now - since >= _SWEEP_SECONDS
            if too_old or too_many:
                closed["time" if too_old else "number"] += 1
                # Its transport then finds the end of the stream, and closes the socket.
                with suppress(OSError):
                    self.connections.pop(address).socket.shutdown(socket.SHUT_RDWR)
        return closed


async def _serve(
    connection: _Connection, app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    whole = False

    async def noted() -> Message:
        nonlocal whole
        message = await receive()
        connection.idle_since = time.monotonic()
        if not whole and not message.get("more_body"):
            whole = True
            connection.requests += 1
        return message

    connection.idle_since = time.monotonic()
    try:
        await app(scope, noted, send)
    finally:
        connection.requests -= whole
        connection.idle_since = time.monotonic()
