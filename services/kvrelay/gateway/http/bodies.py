"""Reads and parses the body of a request, for the routes of every API."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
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
        async with self.hold(request) as raw:
            return await self.parse(len(raw), partial(parse, raw))

    def hold(self, request: Request) -> AbstractAsyncContextManager[bytearray]:
        """For a body that may have to be parsed more than once."""
        return self._uploads.read(request)

    async def parse(self, size: int, work: Callable[[], T]) -> T:
        """`work` and its result must be fit to pickle."""
        return await self._parsers.parse(size, work)
