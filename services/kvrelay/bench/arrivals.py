"""When requests are sent: a fixed number at a time, or as they would arrive from many users."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence

from kvrelay.bench.timing import Target, Timing, send
from kvrelay.bench.workloads import Query


async def run_concurrent(
    target: Target, queries: Sequence[Query], concurrency: int, *, timeout: float | None = None
) -> list[Timing]:
    """Keep `concurrency` requests open until all are answered."""
    timings: list[Timing] = []
    waiting = iter(queries)

    async def user() -> None:
        for query in waiting:
            timings.append(timing := Timing())
            await send(target, query, timing, timeout=timeout)

    await asyncio.gather(*(user() for _ in range(min(concurrency, len(queries)))))
    return timings


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Seconds from the start. One seed gives one pattern, which `rate` only stretches.

    Given their number, Poisson arrivals are uniform over the period. Drawing them that way makes
    the rate of even a short run exactly `rate`.
    """
    draw = random.Random(seed)
    return sorted(draw.random() * count / rate for _ in range(count))


async def run_arrivals(
    target: Target,
    queries: Sequence[Query],
    arrivals: Sequence[float],
    *,
    timeout: float | None = None,
    skip_idle: bool = False,
    give_up: Callable[[list[Timing]], bool] = lambda ended: False,
) -> list[Timing]:
    """Send each query at its time, whatever is still open. Returns those that ended.

    Latency counts from the planned time, so a late sender cannot hide a queue. `skip_idle` jumps
    to the next arrival whenever nothing is open, which changes no latency and spoils throughput.
    Once `give_up` is true of the requests that have ended, the rest are cancelled.
    """
    ended: list[Timing] = []
    running: set[asyncio.Task[Timing]] = set()

    async def collect(seconds: float | None) -> None:
        done, _ = await asyncio.wait(running, timeout=seconds, return_when="FIRST_COMPLETED")
        running.difference_update(done)
        ended.extend(task.result() for task in done)

    start = time.perf_counter()
    try:
        for query, arrival in zip(queries, arrivals, strict=True):
            while (early := start + arrival - time.perf_counter()) > 0:
                if running:
                    await collect(early)
                elif skip_idle:
                    start -= early
                else:
                    await asyncio.sleep(early)
                if give_up(ended):
                    return ended
            timing = Timing(sent=start + arrival)
            running.add(asyncio.create_task(send(target, query, timing, timeout=timeout)))
        while running and not give_up(ended):
            await collect(None)
        return ended
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
