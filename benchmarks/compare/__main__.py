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
from benchmarks.compare.setup import BenchmarkError, Folder, Model, Setup, progress
from kvrelay.client import ClientError
from kvrelay.core.bundle import DEFAULT_MODEL
from kvrelay.core.errors import KvrelayError

_RESULTS = "results.json"
_EXPECTED = (KvrelayError, ClientError, OSError)


def _folder(help: str) -> Any:
    return Option(exists=True, file_okay=False, resolve_path=True, help=help)


def _file(help: str) -> Any:
    panel = "For the server rows: files of your own, in place of llama.cpp's folders"
    return Option(exists=True, dir_okay=False, resolve_path=True, help=help, rich_help_panel=panel)


def command(
    llama_cpp: Annotated[Path | None, _folder("llama.cpp's programs, built for this CPU.")] = None,
    llama_cpp_source: Annotated[Path | None, _folder("Its source, for the converter.")] = None,
    ik_llama: Annotated[Path | None, _folder("ik_llama.cpp's programs, likewise.")] = None,
    ik_llama_source: Annotated[Path | None, _folder("Its source, for the experts rows.")] = None,
    openvino: Annotated[
        Path | None,
        _folder(
            "The bin of an environment with openvino-genai, optimum-intel and nncf, and for the "
            "embedding rows onnxruntime and onnx."
        ),
    ] = None,
    work: Annotated[
        Path | None,
        Option(help="Keeps the peers' models and best settings.", show_default="in --out"),
    ] = None,
    llama_server: Annotated[Path | None, _file("llama.cpp's server, built for this CPU.")] = None,
    gguf: Annotated[Path | None, _file("--model in Q8_0.")] = None,
    vision_gguf: Annotated[Path | None, _file("--vision-model in Q8_0.")] = None,
    mmproj: Annotated[Path | None, _file("Its vision tower.")] = None,
    large_gguf: Annotated[Path | None, _file("--large-model in Q8_0.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    vision_model: str = DEFAULT_MODEL,
    large_model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    quality_model: Annotated[
        str, Option(help="Whose int4 is scored, beside --large-model's. Also for the kv rows.")
    ] = "ibm-granite/granite-4.0-350m",
    experts_model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    small_embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
    base_embedder: str = "sentence-transformers/all-mpnet-base-v2",
    gpt_oss_layers: Annotated[
        int, Option(min=1, max=24, help="Of the random gpt-oss-20b. 12 take 22 GB of disk in all.")
    ] = 12,
    rows: Annotated[
        str | None,
        Option(
            help="With commas: rows, their first words, or the groups peers, targets, "
            "embeddings, gptoss, server, extra, long, scorecard and all.",
            show_default="peers,targets; with --llama-server, the server's",
        ),
    ] = None,
    runs: Annotated[int, Option(min=1, help="Rounds of a row.")] = 5,
    long_runs: Annotated[int, Option(min=1, help="Rounds of the row kv-speed.")] = 1,
    goodput_runs: Annotated[int, Option(min=1, help="Paired goodput searches.")] = 5,
    trial_requests: Annotated[int, Option(min=2, help="Requests in a goodput trial.")] = 10,
    max_trials: Annotated[int, Option(min=1, help="The most trials in a goodput search.")] = 6,
    tune: Annotated[bool, Option(help="Find the peers' best settings, as fairness needs.")] = True,
    drop_below: Annotated[
        float,
        Option(
            min=0,
            max=1,
            help="To save time, stop measuring a peer where its first round gives less than this "
            "share of the fastest peer's rate. Below the square of it, its trial ends early too, "
            "and stands for that round.",
        ),
    ] = 0,
    kvrelay_flags: Annotated[str, Option(help="More flags for kvrelay serve.")] = "",
    out: Annotated[Path, Option(help="The folder of results.")] = Path("benchmarks/results"),
    plan: Annotated[bool, Option("--plan", help="Only print the rows and their times.")] = False,
    redraw: Annotated[bool, Option("--redraw", help="Only write the report and plots.")] = False,
) -> None:
    """Measure kvrelay against other engines, on two cores of a quiet Linux machine.

    Each row is merged into results.json as it finishes. To choose the cores, run under taskset.
    """
    if redraw:
        return _write_report(out)
    folders: dict[Folder, Path | None] = {
        "--llama-cpp": llama_cpp,
        "--llama-cpp-source": llama_cpp_source,
        "--ik-llama": ik_llama,
        "--ik-llama-source": ik_llama_source,
        "--openvino": openvino,
    }
    setup = Setup(
        folders={flag: path for flag, path in folders.items() if path},
        work=work or out / "work",
        text=Model(model, gguf=gguf),
        vision=Model(vision_model, sees=True, gguf=vision_gguf, mmproj=mmproj),
        large=Model(large_model, gguf=large_gguf),
        quality=Model(quality_model),
        experts=Model(experts_model),
        small_embedder=Model(small_embedder),
        base_embedder=Model(base_embedder),
        gpt_oss_layers=gpt_oss_layers,
        cores=_two_cores(),
        logs=out / "logs",
        runs=runs,
        long_runs=long_runs,
        goodput_runs=goodput_runs,
        trial_requests=trial_requests,
        max_trials=max_trials,
        tune=tune,
        drop_below=drop_below,
        kvrelay_flags=tuple(shlex.split(kvrelay_flags)),
        llama_server=llama_server,
    )
    chosen = catalog.select(
        rows or ("server,extra,scale,handoff" if llama_server else "peers,targets")
    )
    if rows == "all" and llama_server and not setup.folders:
        chosen = catalog.select("server,extra,long,scale,handoff")  # all that those files allow
    _print_plan(chosen, setup)
    if plan:
        return None
    for row in chosen:
        catalog.require_folders(row, setup)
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
    seconds = {row.name: (row.estimate(setup), row.trials if setup.tune else 0) for row in rows}
    seconds["in all"] = sum(s for s, _ in seconds.values()), sum(s for _, s in seconds.values())
    for name, (rounds, trials) in seconds.items():
        more = f", and {trials / 60:.1f} for trials, the first time" if trials else ""
        print(f"{name:<20} about {rounds / 60:4.1f} min{more}", file=sys.stderr)


async def _measure(rows: list[catalog.Row], setup: Setup, file: Path) -> list[str]:
    """Returns the rows that failed. One failure does not cost the others."""
    task = asyncio.current_task()
    assert task
    # Unwinding is what stops the servers.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    arena, facts, failed = Arena(setup), machine.describe(setup), []
    try:
        for row in rows:
            progress(row.name)
            began = time.monotonic()
            try:
                async with arena.row():
                    lines = await row.measure(arena)
            except _EXPECTED as error:
                progress(f"  failed: {error!s:.500}")
                failed.append(row.name)
                continue
            if row.needs and not setup.tune:
                arena.notes["warning, untuned"] = "the peers may not be at their best settings"
            seconds = round(time.monotonic() - began)
            results.save(file, row.name, results.RowResult(lines, arena.notes, facts, seconds))
            for line in lines:
                progress(f"  {line.title}: {report.number(line.ratio)}x")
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
    print(text.partition("\n## Settings")[0])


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
