"""One measurement of a server: warm up, run the load or search for the goodput, and report."""

import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from kvrelay.bench import goodput
from kvrelay.bench.arrivals import poisson_arrivals, run_arrivals, run_concurrent
from kvrelay.bench.summary import Limits, RunSummary
from kvrelay.bench.timing import RequestFailedError, Target, send
from kvrelay.bench.workloads import Query, Workload


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    limits: Limits
    requests: int
    seed: int = 0
    timeout: float | None = None

    async def warm_up(self, target: Target) -> None:
        """One short request, not counted. If it fails, so would the rest, so that is an error."""
        (query,) = self._queries(1)
        timing = await send(
            target, replace(query, max_tokens=min(query.max_tokens, 8)), timeout=self.timeout
        )
        if timing.error:
            raise RequestFailedError(f"the warm-up request failed: {timing.error}")

    async def at_concurrency(self, target: Target, concurrency: int) -> RunSummary:
        queries = self._queries(self.requests)
        timings = await run_concurrent(target, queries, concurrency, timeout=self.timeout)
        return RunSummary.of(timings, self.limits)

    async def at_rate(self, target: Target, rate: float) -> RunSummary:
        queries = self._queries(self.requests)
        arrivals = poisson_arrivals(self.requests, rate, self.seed)
        timings = await run_arrivals(target, queries, arrivals, timeout=self.timeout)
        return RunSummary.of(timings, self.limits)

    async def goodput(
        self, target: Target, start: float, trials: int, on_trial: Callable[["Trial"], None]
    ) -> "Goodput":
        done: list[Trial] = []

        async def passes(rate: float) -> bool:
            queries = self._queries(self.requests)
            passed, timings = await goodput.trial(
                target, queries, self.limits, rate=rate, seed=self.seed, timeout=self.timeout
            )
            done.append(Trial(rate, passed, RunSummary.of(timings, self.limits)))
            on_trial(done[-1])
            return passed

        bracket = await goodput.search(passes, start, trials=trials)
        return Goodput(bracket.passed, bracket.missed, done)

    def _queries(self, count: int) -> list[Query]:
        # New content every time, so that not even a repeat of the command hits a cache.
        return self.workload.queries(count, content=secrets.token_hex(), seed=self.seed)


@dataclass(frozen=True)
class Trial:
    rate: float
    passed: bool
    summary: RunSummary

    def to_json(self) -> dict[str, Any]:
        """Without throughput, which means nothing once idle time is skipped."""
        figures = {k: v for k, v in asdict(self.summary).items() if not k.endswith("_per_second")}
        return {"rate": self.rate, "passed": self.passed, **figures}


@dataclass(frozen=True)
class Goodput:
    """Requests a second. `goodput` is None if no rate passed, `missed_at` if every rate did."""

    goodput: float | None
    missed_at: float | None
    trials: list[Trial]

    def to_json(self) -> dict[str, Any]:
        trials = [trial.to_json() for trial in self.trials]
        return {"goodput": self.goodput, "missed_at": self.missed_at, "trials": trials}
