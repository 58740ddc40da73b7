"""Reads and parses the body of a request, for the routes of every API."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import Request

from kvrelay.gateway.http.uploads import Uploads
from kvrelay.gateway.parsing import Parsers

T = TypeVar("T")


class Bodies:
    def __init__(self, uploads: Uploads, parsers: Parsers) -> None:
        self._uploads = uploads
        self._parsers = parsers

    async def read(self, request: Request, parse: Callable[[bytearray], T]) -> T:
        """`parse` and its result must be fit to pickle."""
        async with self._uploads.read(request) as raw:
            return await self._parsers.parse(len(raw), partial(parse, raw))
