"""Goodput: the highest request rate at which 90% of requests meet both latency limits."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from kvrelay.bench.arrivals import poisson_arrivals, run_arrivals
from kvrelay.bench.summary import Limits
from kvrelay.bench.timing import Target, Timing
from kvrelay.bench.workloads import Query


@dataclass(frozen=True)
class Bracket:
    """The highest rate that passed, and the lowest that did not. None if no trial went that way."""

    passed: float | None = None
    missed: float | None = None


async def search(
    passes: Callable[[float], Awaitable[bool]], start: float, *, trials: int, within: float = 1.1
) -> Bracket:
    """Double or halve `start` until the outcome changes, then bisect to a factor of `within`."""
    passed = missed = None
    rate = start
    for _ in range(trials):
        if await passes(rate):
            passed = rate
        else:
            missed = rate
        if passed is None or missed is None:
            rate = rate / 2 if passed is None else rate * 2
        elif missed / passed <= within:
            break
        else:
            rate = math.sqrt(passed * missed)
    return Bracket(passed, missed)


async def trial(
    target: Target,
    queries: Sequence[Query],
    limits: Limits,
    *,
    rate: float,
    seed: int,
    timeout: float | None = None,
) -> tuple[bool, list[Timing]]:
    """Whether `rate` passes, and the requests that ended. It stops once it cannot pass."""

    def lost(ended: list[Timing]) -> bool:
        return sum(not limits.met_by(timing) for timing in ended) > len(queries) // 10

    arrivals = poisson_arrivals(len(queries), rate, seed)
    timings = await run_arrivals(
        target, queries, arrivals, timeout=timeout, skip_idle=True, give_up=lost
    )
    return not lost(timings), timings
