"""Stops the work on a request as soon as its client hangs up, which Starlette does not."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")


async def until_hang_up(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """For a request whose body has been read. Raises ClientDisconnect if the work was stopped."""
    working, hang_up = asyncio.create_task(work), asyncio.create_task(_wait_for_hang_up(receive))
    try:
        await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        hang_up.cancel()
        await asyncio.wait([working, hang_up])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
