"""Sends one request to any kind of server, and records when its tokens came."""

import asyncio
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol

from kvrelay.bench.workloads import Query
from kvrelay.core.errors import KvrelayError


class RequestFailedError(KvrelayError):
    """The server refused a request, broke off its answer or could not be reached."""


@dataclass
class Timing:
    """Times are seconds of `time.perf_counter`. A count is None if the server did not give it."""

    sent: float = field(default_factory=time.perf_counter)
    tokens: list[float] = field(default_factory=list)
    ended: float = 0.0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    error: str | None = None

    @property
    def first_token(self) -> float:
        return self.tokens[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.tokens)]


class Target(Protocol):
    async def stream(self, query: Query, timing: Timing) -> None:
        """Fill in `timing` as the answer comes, or raise RequestFailedError."""


async def send(
    target: Target, query: Query, timing: Timing | None = None, *, timeout: float | None = None
) -> Timing:
    """A failure is recorded, not raised. Pass `timing` to watch it fill, or to set `sent`."""
    timing = timing or Timing()
    try:
        async with asyncio.timeout(timeout):
            await target.stream(query, timing)
        if not timing.tokens:
            timing.error = "the answer was empty"
    except RequestFailedError as error:
        timing.error = str(error)
    except TimeoutError:
        timing.error = f"no whole answer within {timeout} s"
    timing.ended = time.perf_counter()
    return timing
