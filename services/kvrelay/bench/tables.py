"""Results as plain text."""

from dataclasses import astuple

from kvrelay.bench.measurement import Goodput, Trial
from kvrelay.bench.summary import Limits, RunSummary, Spread

TRIAL_HEADINGS = "requests/s  result  ended  within limits  failed  p90 first token  longest gap"

_SHOWN_ERRORS = 10


def summary_table(summary: RunSummary, limits: Limits) -> str:
    s = summary
    rows = {
        "requests": f"{s.requests} in {s.seconds:.1f} s, {s.failed} failed",
        "throughput": f"{s.requests_per_second:.2f} requests/s, "
        f"{s.output_tokens_per_second:.1f} output tokens/s",
        "tokens": f"{_count(s.prompt_tokens)} prompt, {_count(s.cached_tokens)} cached, "
        f"{s.output_tokens} output",
        "within limits": f"{s.within_limits} of {s.requests} ({_limits(limits)})",
    }
    latency = [
        f"{'ms':<15}" + "".join(f"{name:>10}" for name in ("p50", "p90", "p99", "max")),
        f"{'first token':<15}{_spread(s.first_token_ms)}",
        f"{'token gap':<15}{_spread(s.gap_ms)}",
    ]
    totals = [f"{name:<15}{value}" for name, value in rows.items()]
    return "\n".join([*totals, "", *latency, *_errors(s)])


def trial_row(trial: Trial) -> str:
    s = trial.summary
    first_token = f"{s.first_token_ms.p90:.0f} ms" if s.first_token_ms else "-"
    gap = f"{s.gap_ms.max:.0f} ms" if s.gap_ms else "-"
    row = (
        f"{trial.rate:>10.3g}  {'pass' if trial.passed else 'miss':<6}  {s.requests:>5}  "
        f"{s.within_limits:>13}  {s.failed:>6}  {first_token:>15}  {gap:>11}"
    )
    return "\n".join([row, *_errors(s)])


def goodput_line(result: Goodput, limits: Limits) -> str:
    if result.goodput is None:
        return f"goodput: no rate passed, down to {result.missed_at:.3g}/s ({_limits(limits)})"
    bound = "at least " if result.missed_at is None else ""
    return f"goodput: {bound}{result.goodput:.3g} requests/s ({_limits(limits)})"


def _limits(limits: Limits) -> str:
    return f"first token within {limits.first_token_ms:g} ms, no gap above {limits.gap_ms:g} ms"


def _count(count: int | None) -> str:
    return "unreported" if count is None else str(count)


def _spread(spread: Spread | None) -> str:
    return "".join(f"{ms:>10.1f}" for ms in astuple(spread)) if spread else f"{'-':>10}" * 4


def _errors(summary: RunSummary) -> list[str]:
    lines = [f"error, {count} times: {cause}" for cause, count in summary.errors.items()]
    if (more := len(lines) - _SHOWN_ERRORS) > 0:
        return [*lines[:_SHOWN_ERRORS], f"and {more} more causes, which --json lists"]
    return lines
