"""Runs programs on given cores, and leaves none behind."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.compare.setup import BenchmarkError, Setup

Command = Sequence[str | Path | int]
Environment = Mapping[str, str]


@asynccontextmanager
async def pinned(
    command: Command,
    cores: Sequence[int],
    log: Path,
    *,
    piped: bool = True,
    environment: Environment | None = None,
) -> AsyncIterator["subprocess.Popen[bytes]"]:
    """Standard error goes to `log`, as does the output unless it is `piped`."""
    process = _spawn(command, cores, log, piped, environment or {})
    try:
        yield process
    finally:
        process.terminate()
        try:
            await asyncio.to_thread(process.wait, 60)
        finally:
            with process:
                process.kill()


async def output_of(
    command: Command,
    setup: Setup,
    name: str,
    *,
    with_errors: bool = False,
    environment: Environment | None = None,
) -> str:
    """Run a program to its end. `name` is that of its log."""
    log = setup.logs / f"{name}.log"
    earlier = log.stat().st_size if log.exists() else 0
    async with pinned(command, setup.cores, log, environment=environment) as process:
        output, _ = await asyncio.to_thread(process.communicate)
    if process.returncode:
        raise BenchmarkError(f"{name} failed with status {process.returncode}; see {log}")
    if with_errors:
        output += log.read_bytes()[earlier:]
    return output.decode(errors="replace")


def _spawn(
    command: Command, cores: Sequence[int], log: Path, piped: bool, environment: Environment
) -> "subprocess.Popen[bytes]":
    # A child inherits its affinity. Setting it afterwards could miss the first threads.
    ours = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        with log.open("ab") as file:
            return subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if piped else file,
                stderr=file,
                env={**os.environ, **environment},
            )
    finally:
        os.sched_setaffinity(0, ours)
