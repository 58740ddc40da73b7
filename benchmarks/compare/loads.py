"""The requests that the rows send, and the ways of sending them that several rows share."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

from benchmarks.compare.servers import PATIENCE, Server
from benchmarks.compare.setup import BenchmarkError
from kvrelay.bench.targets import RequestTiming
from kvrelay.bench.workloads import Query, Workload

# " the" in the SmolLM vocabulary. What a dense model writes does not change its speed.
_ONE_WORD = {260: 100.0}
# Two tiles and the overview: the fewest that both servers can be made to agree on.
IMAGE_SIZE = (1024, 512)
LONG_PROMPT = 1500


def texts(count: int, prompt_tokens: int, max_tokens: int, content: str) -> list[Query]:
    workload = Workload("text", prompt_tokens, max_tokens, form="text", logit_bias=_ONE_WORD)
    return workload.queries(count, content=f"{content} {prompt_tokens}")


def text(prompt_tokens: int, max_tokens: int, content: str) -> Query:
    return texts(1, prompt_tokens, max_tokens, content)[0]


def image(max_tokens: int, content: str, size: tuple[int, int] = IMAGE_SIZE) -> Query:
    workload = Workload("image", max_tokens=max_tokens, image_size=size, logit_bias=_ONE_WORD)
    return workload.queries(1, content=content)[0]


def mix(count: int, max_tokens: int, content: str, seed: int) -> list[Query]:
    """Half long prompts and half images, in an order that `seed` decides."""
    workload = Workload(
        "mixed", LONG_PROMPT, max_tokens, image_size=IMAGE_SIZE, form="text", logit_bias=_ONE_WORD
    )
    return workload.queries(count, content=content, seed=seed)


Until = Callable[[Callable[[], bool]], Awaitable[None]]


@asynccontextmanager
async def decoding(
    server: Server, queries: Sequence[Query]
) -> AsyncIterator[tuple[list[RequestTiming], Until]]:
    """Streams that are all decoding for the whole block, and a way to wait while they do."""
    streams = [RequestTiming() for _ in queries]
    tasks = [asyncio.create_task(server.ask(*each)) for each in zip(queries, streams, strict=True)]

    async def until(condition: Callable[[], bool]) -> None:
        async with asyncio.timeout(PATIENCE):
            while not condition():
                done, _ = await asyncio.wait(tasks, timeout=0.05, return_when="FIRST_COMPLETED")
                for task in done:
                    task.result()
                    raise BenchmarkError(f"a stream of {server.name} ended while it was measured")

    try:
        await until(lambda: all(stream.tokens for stream in streams))
        yield streams, until
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def decode_rate(server: Server, queries: Sequence[Query], steps: int) -> float:
    """Tokens a second over all streams, counted only after the last has had its first token."""
    async with decoding(server, queries) as (streams, until):
        start = max(stream.tokens[0] for stream in streams)
        await until(lambda: all(len(_since(start, s)) > steps for s in streams))
        return total_rate(streams, steps)


def total_rate(streams: Sequence[RequestTiming], steps: int) -> float:
    start = max(stream.tokens[0] for stream in streams)
    windows = [_since(start, stream) for stream in streams]
    return sum(steps / (window[steps] - window[0]) for window in windows)


def _since(start: float, stream: RequestTiming) -> list[float]:
    return [token for token in stream.tokens if token >= start]
