"""Runs the scripts in this folder with the peers' own Python."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benchmarks.compare.processes import Command, pinned
from benchmarks.compare.setup import BenchmarkError, Setup

# Unless told otherwise, OpenVINO and NNCF report their use to Intel, and ONNX Runtime to Microsoft.
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}

Ask = Callable[[object], Awaitable[Any]]


def command(setup: Setup, script: str) -> Command:
    # -P keeps this folder off the path, where openvino.py would hide the real package.
    return [setup.program("--openvino", "python"), "-P", Path(__file__).with_name(script)]


@asynccontextmanager
async def answering(
    setup: Setup, engine: str, script: str, arguments: Command
) -> AsyncIterator[Ask]:
    """A script that prints a line when ready, and then answers lines of JSON."""
    log = setup.logs / f"{engine.lower().replace(' ', '-')}.log"
    whole = [*command(setup, script), *arguments]
    # NumPy's idle threads would spin on the engine's cores.
    environment = NO_TELEMETRY | {"OPENBLAS_NUM_THREADS": "1"}
    async with pinned(whole, setup.cores, log, environment=environment) as process:

        async def reply() -> bytes:
            assert process.stdout
            if not (line := await asyncio.to_thread(process.stdout.readline)):
                raise BenchmarkError(f"{engine} failed; see {log}")
            return line

        async def ask(request: object) -> Any:
            assert process.stdin
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            return json.loads(await reply())

        await reply()
        yield ask
