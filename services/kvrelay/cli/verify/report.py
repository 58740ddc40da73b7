"""Prints each line's result on standard output, and progress and a summary on standard error."""

import asyncio
import json
import os
import sys
import time
from collections import Counter
from contextlib import nullcontext
from typing import BinaryIO

from rich.console import Console
from rich.progress import Progress

from kvrelay.cli.batch.lines import raw_lines
from kvrelay.cli.verify.verifier import Outcome, Result, Verifier

_BAR_SECONDS = 0.25
_LOG_SECONDS = 10


async def report_on(file: BinaryIO, verifier: Verifier, *, as_json: bool) -> Counter[Outcome]:
    """Check every line of the file, and return how many had each outcome."""
    counts: Counter[Outcome] = Counter()
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    # Results that share the bar's terminal are printed above it.
    bar = Progress(
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_interactive,
    )
    task = bar.add_task("Verifying", total=os.fstat(file.fileno()).st_size or None)
    began = time.monotonic()

    async def show_progress() -> None:
        while True:
            await asyncio.sleep(_LOG_SECONDS if bar.disable else _BAR_SECONDS)
            state = f"{counts.total():,} lines, {verifier.tokens:,} tokens"
            bar.update(task, description=state)
            if bar.disable:
                console.print(
                    f"{state}, {bar.tasks[0].percentage:.0f}% of the file"
                    if bar.tasks[0].total
                    else state
                )

    showing = asyncio.create_task(show_progress())
    try:
        with bar if console.is_interactive else nullcontext():
            async for place, result in verifier.check_all(raw_lines(file)):
                counts[result.outcome] += 1
                print(_line(place.number, result, as_json), flush=True)
                bar.update(task, completed=place.offset + place.size)
    finally:
        showing.cancel()
    if counts:
        totals = " ".join(f"{each.capitalize()}: {counts[each]:,}." for each in Outcome)
        console.print(
            f"{totals} Tokens: {verifier.tokens:,}, in {time.monotonic() - began:,.2f} s."
        )
    return counts


def _line(number: int, result: Result, as_json: bool) -> str:
    if as_json:
        outcome = result.outcome.name.lower()
        return json.dumps({"line": number, "result": outcome, "detail": result.detail or None})
    # An error can quote a saved request, and must not act on the terminal or forge another line.
    detail = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in result.detail)
    return f"line {number}: {result.outcome}{': ' * bool(detail)}{detail}"
