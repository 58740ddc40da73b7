"""Runs the answers of one HTTP request side by side, and merges their events."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager

from kvrelay.core.request import Request
from kvrelay.gateway.gateway import Gateway
from kvrelay.output.events import Delta, Summary

# Each event with the index of its answer.
Events = AsyncIterable[tuple[int, Delta | Summary]]

# Past this many unsent events the answers pause, so that a slow reader holds back its workers.
_MAX_UNSENT = 32


@asynccontextmanager
async def open_answers(
    gateway: Gateway, requests: Sequence[Request]
) -> AsyncIterator["MergedAnswers"]:
    """Start every request, or raise why one cannot start. Leaving the block stops them all."""
    answers = MergedAnswers(gateway)
    try:
        # One after another, so that the later answers to a prompt find it in the cache.
        for request in requests:
            await answers.start(request)
        yield answers
    finally:
        await answers.stop()


class MergedAnswers:
    """Iterates over (choice index, event) until every answer has ended, or one has failed."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._tasks: list[asyncio.Task[None]] = []
        self._events: asyncio.Queue[tuple[int, Delta | Summary | Exception]] = asyncio.Queue()
        self._failure: Exception | None = None
        self._unfinished = 0
        self._being_read = False

    async def start(self, request: Request) -> None:
        settled = asyncio.Event()
        self._tasks.append(asyncio.create_task(self._relay(len(self._tasks), request, settled)))
        self._unfinished += 1
        await settled.wait()
        if self._failure:
            raise self._failure

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def __aiter__(self) -> "MergedAnswers":
        self._being_read = True
        return self

    async def __anext__(self) -> tuple[int, Delta | Summary]:
        if not self._unfinished:
            raise StopAsyncIteration
        index, event = await self._events.get()
        self._events.task_done()
        if isinstance(event, Exception):
            raise event
        self._unfinished -= isinstance(event, Summary)
        return index, event

    async def _relay(self, index: int, request: Request, settled: asyncio.Event) -> None:
        try:
            async with self._gateway.generate(request) as answer:
                settled.set()
                async for event in answer:
                    self._events.put_nowait((index, event))
                    # No pause before the reading starts: a later answer may need this one's blocks.
                    if self._being_read and self._events.qsize() > _MAX_UNSENT:
                        await self._events.join()
        except Exception as error:
            self._failure = self._failure or error
            self._events.put_nowait((index, error))
        finally:
            settled.set()
