"""The command line."""

import asyncio
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from benchmarks.compare import catalog, machine, plots, report, results
from benchmarks.compare.arena import Arena
from benchmarks.compare.setup import BenchmarkError, Model, Setup
from kvrelay.client import ClientError
from kvrelay.core.bundle import DEFAULT_MODEL
from kvrelay.core.errors import KvrelayError

_RESULTS = "results.json"
_EXPECTED = (KvrelayError, ClientError, OSError)


def _file(help: str) -> Any:
    return Option(exists=True, dir_okay=False, resolve_path=True, help=help)


def command(
    llama_server: Annotated[Path | None, _file("llama.cpp's server, built for this CPU.")] = None,
    gguf: Annotated[Path | None, _file("--model in Q8_0.")] = None,
    vision_gguf: Annotated[Path | None, _file("--vision-model in Q8_0.")] = None,
    mmproj: Annotated[Path | None, _file("Its vision tower.")] = None,
    large_gguf: Annotated[Path | None, _file("--large-model in Q8_0.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    vision_model: str = DEFAULT_MODEL,
    large_model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    rows: Annotated[
        str, Option(help="Rows, or the groups headline, extra, long and all, with commas.")
    ] = "headline,extra",
    runs: Annotated[int, Option(min=1, help="Paired runs of a row.")] = 5,
    goodput_runs: Annotated[int, Option(min=1, help="Paired goodput searches.")] = 5,
    trial_requests: Annotated[int, Option(min=2, help="Requests in a goodput trial.")] = 10,
    max_trials: Annotated[int, Option(min=1, help="The most trials in a goodput search.")] = 6,
    tune: Annotated[bool, Option(help="Find the peer's best settings, as fairness needs.")] = True,
    kvrelay_flags: Annotated[str, Option(help="More flags for kvrelay serve.")] = "",
    out: Annotated[Path, Option(help="The folder of results.")] = Path("benchmarks/results"),
    plan: Annotated[bool, Option("--plan", help="Only print the rows and their times.")] = False,
    redraw: Annotated[bool, Option("--redraw", help="Only write the report and plots.")] = False,
) -> None:
    """Measure kvrelay against llama-server on two cores of a quiet Linux machine.

    Each row is merged into results.json as it finishes. To choose the cores, run under taskset.
    """
    if redraw:
        return _write_report(out)
    setup = Setup(
        llama_server=llama_server,
        text=Model(model, gguf),
        vision=Model(vision_model, vision_gguf, mmproj),
        large=Model(large_model, large_gguf),
        cores=_two_cores(),
        logs=out / "logs",
        runs=runs,
        goodput_runs=goodput_runs,
        trial_requests=trial_requests,
        max_trials=max_trials,
        tune=tune,
        kvrelay_flags=tuple(shlex.split(kvrelay_flags)),
    )
    chosen = catalog.select(rows)
    _print_plan(chosen, setup)
    if plan:
        return None
    for row in chosen:
        catalog.require_files(row, setup)
    results.load(out / _RESULTS)  # refuse a damaged file now, and not after the first row
    setup.logs.mkdir(parents=True, exist_ok=True)
    failed = asyncio.run(_measure(chosen, setup, out / _RESULTS))
    if len(failed) < len(chosen):
        _write_report(out)
    if failed:
        raise BenchmarkError(f"these rows failed, and were not saved: {', '.join(failed)}")
    return None


def _two_cores() -> tuple[int, ...]:
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        raise BenchmarkError("the comparison needs Linux and two cores")
    return tuple(sorted(os.sched_getaffinity(0))[:2])


def _print_plan(rows: list[catalog.Row], setup: Setup) -> None:
    minutes = {row.name: row.estimate(setup) / 60 for row in rows}
    for name, value in {**minutes, "in all": sum(minutes.values())}.items():
        print(f"{name:<14} about {value:4.1f} min", file=sys.stderr)


async def _measure(rows: list[catalog.Row], setup: Setup, file: Path) -> list[str]:
    """Returns the rows that failed. One failure does not cost the others."""
    task = asyncio.current_task()
    assert task
    # Unwinding is what stops the servers.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    arena, facts, failed = Arena(setup), machine.describe(setup), []
    try:
        for row in rows:
            print(row.name, file=sys.stderr)
            began = time.monotonic()
            try:
                async with arena.row():
                    lines = await row.measure(arena)
            except _EXPECTED as error:
                print(f"  failed: {error!s:.500}", file=sys.stderr)
                failed.append(row.name)
                continue
            if row.peer and not setup.tune:
                arena.notes["warning, untuned"] = "llama-server may not be at its best settings"
            seconds = round(time.monotonic() - began)
            results.save(file, row.name, results.RowResult(lines, arena.notes, facts, seconds))
            for line in lines:
                print(f"  {line.title}: {report.number(line.ratio)}x", file=sys.stderr)
    finally:
        await arena.close()
    return failed


def _write_report(out: Path) -> None:
    saved = results.load(out / _RESULTS)
    rows = {row.name: saved[row.name] for row in catalog.ROWS if row.name in saved}
    if not rows:
        raise BenchmarkError(f"{out / _RESULTS} holds no results")
    text = report.markdown(rows)
    (out / "results.md").write_text(text, encoding="utf-8")
    plots.draw(rows, out)
    print(text.partition("\n## Machine")[0])


def main() -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(command)
    try:
        app(prog_name="python -m benchmarks.compare")
    except _EXPECTED as error:
        sys.exit(f"compare: {error}")
    except asyncio.CancelledError:
        sys.exit("compare: stopped; the finished rows are saved")


if __name__ == "__main__":
    main()
