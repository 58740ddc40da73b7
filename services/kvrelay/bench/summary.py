"""The statistics of a run."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from kvrelay.bench.timing import Timing


def percentile(values: Iterable[float], percent: int) -> float:
    """By nearest rank: the least of `values` that `percent` of them do not exceed."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * percent / 100), 1) - 1]


@dataclass(frozen=True)
class Limits:
    """The longest wait for a request's first token, and between any two of its tokens."""

    first_token_ms: float
    gap_ms: float

    def met_by(self, timing: Timing) -> bool:
        return (
            timing.error is None
            and timing.first_token * 1000 <= self.first_token_ms
            and max(timing.gaps, default=0) * 1000 <= self.gap_ms
        )


@dataclass(frozen=True)
class Spread:
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def in_ms(cls, seconds: Sequence[float]) -> Self | None:
        if not seconds:
            return None
        return cls(*(percentile(seconds, percent) * 1000 for percent in (50, 90, 99, 100)))


@dataclass(frozen=True)
class RunSummary:
    """Latency and throughput are of the answered requests; a failed one misses the limits."""

    requests: int
    failed: int
    errors: dict[str, int]
    within_limits: int
    seconds: float
    requests_per_second: float
    output_tokens_per_second: float
    output_tokens: int
    prompt_tokens: int | None
    cached_tokens: int | None
    first_token_ms: Spread | None
    gap_ms: Spread | None

    @classmethod
    def of(cls, timings: Sequence[Timing], limits: Limits) -> Self:
        answered = [timing for timing in timings if timing.error is None]
        errors = Counter(timing.error for timing in timings if timing.error is not None)
        seconds = max(t.ended for t in timings) - min(t.sent for t in timings)
        output_tokens = sum(t.generated_tokens or len(t.tokens) for t in answered)
        return cls(
            requests=len(timings),
            failed=errors.total(),
            errors=dict(errors.most_common()),
            within_limits=sum(map(limits.met_by, timings)),
            seconds=seconds,
            requests_per_second=len(answered) / seconds,
            output_tokens_per_second=output_tokens / seconds,
            output_tokens=output_tokens,
            prompt_tokens=_total([t.prompt_tokens for t in answered]),
            cached_tokens=_total([t.cached_tokens for t in answered]),
            first_token_ms=Spread.in_ms([t.first_token for t in answered]),
            gap_ms=Spread.in_ms([gap for t in answered for gap in t.gaps]),
        )


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
