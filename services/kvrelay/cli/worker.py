"""The flags and the start-up that `kvrelay prefill` and `kvrelay decode` share."""

import gc
import os
import re
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from kvrelay.cli.server_options import (
    Backend,
    ListenOptions,
    MutualTlsOptions,
    exit_on_signals,
    flag,
    parse_size,
    seconds_flag,
)
from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import shorten
from kvrelay.rpc.logs import configure_logging
from kvrelay.rpc.ports import require_free
from kvrelay.rpc.settings import StartupError, WorkerSettings
from kvrelay.runner.settings import EngineSettings

if TYPE_CHECKING:
    from kvrelay.rpc.worker.service import Worker
    from kvrelay.runner.engine import Engine

Name = Annotated[
    str | None,
    flag("name", "The name in stats, status and logs.", show_default="the role and a random tag"),
]
Open = Callable[["Engine", WorkerSettings], AbstractAsyncContextManager["Worker"]]


@dataclass(frozen=True)
class EngineOptions:
    backend: Backend = None
    threads: Annotated[
        int | None, flag("threads", "Compute threads.", min=1, show_default="the usable cores")
    ] = None
    kv_cache_size: Annotated[
        int | None,
        flag(
            "kv-cache-size",
            "Memory for the KV pool, such as 512MB. It must hold one full context.",
            parser=parse_size,
            metavar="SIZE",
            show_default="up to 1GB, or one context if larger",
        ),
    ] = None
    max_running: Annotated[int, flag("max-running", "Requests computed together.", min=1)] = (
        EngineSettings.max_running
    )
    max_waiting: Annotated[
        int, flag("max-waiting", "Requests that may queue before more are refused.", min=0)
    ] = EngineSettings.max_waiting
    chunk_size: Annotated[
        int, flag("chunk-size", "Prompt positions computed in one step.", min=1)
    ] = EngineSettings.chunk_size
    prefix_cache: Annotated[
        bool, flag("prefix-cache/--no-prefix-cache", "Reuse the KV of prompts that begin alike.")
    ] = True
    hang_seconds: Annotated[
        float, seconds_flag("hang-seconds", "Report not serving when one step takes this long.")
    ] = WorkerSettings.hang_seconds


def prepare_process(
    role: str,
    name: str | None,
    port: int,
    listen: ListenOptions,
    mtls: MutualTlsOptions,
    options: EngineOptions,
) -> WorkerSettings:
    """Do what must come before numpy is imported, and refuse bad settings before the slow load."""
    # Huge pages would make the whole KV pool resident, and BLAS threads would fight the engine's.
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    exit_on_signals()
    name = name or f"{role}-{secrets.token_hex(3)}"
    if not re.fullmatch(r"[\w.-]{1,128}", name):
        raise StartupError(f"--name takes up to 128 letters, digits and ._- not {shorten(name)}")
    if not options.hang_seconds:
        raise StartupError("--hang-seconds must be above 0")
    configure_logging(name, listen.log_level)
    server = listen.settings(port, mtls.tls())
    for each in (server.port, server.health_port, server.metrics_port):
        require_free(server.host, each or 0)
    return WorkerSettings(name, server, options.hang_seconds)


def run_worker(
    open_worker: Open, bundle: Bundle, options: EngineOptions, settings: WorkerSettings
) -> None:
    """Load the model and serve it until the process is told to stop."""
    import asyncio

    from kvrelay.rpc.lifecycle import serve_until_stopped
    from kvrelay.runner.engine import Engine

    engine_settings = EngineSettings(
        threads=options.threads,
        kv_cache_bytes=options.kv_cache_size,
        max_running=options.max_running,
        max_waiting=options.max_waiting,
        chunk_size=options.chunk_size,
        prefix_cache=options.prefix_cache,
    )
    engine = Engine.load(bundle, engine_settings)
    # A full collection would otherwise walk all of torch's objects between two tokens.
    gc.freeze()

    async def serve() -> None:
        async with open_worker(engine, settings) as worker:
            await serve_until_stopped(worker.server, name=worker.name)

    asyncio.run(serve())
