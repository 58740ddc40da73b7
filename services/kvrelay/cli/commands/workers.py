"""`kvrelay prefill` and `kvrelay decode`: each starts one worker process."""

import gc
import ipaddress
import logging
import re
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from kvrelay.cli.options.flags import comma_separated, flag, with_option_groups
from kvrelay.cli.options.server import (
    ClusterOptions,
    ListenOptions,
    Model,
    Port,
    Revision,
    ServedModelName,
    checked_model_name,
    exit_on_signals,
)
from kvrelay.cli.options.worker import (
    Adapters,
    EngineOptions,
    LocalPrefillTokens,
    Name,
    SpeculationOptions,
    WorkersOnHost,
    parse_adapters,
)
from kvrelay.cli.start_up import compile_ahead, configure_numpy, lasting_imports
from kvrelay.core.adapters import ServedAdapter
from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import shorten
from kvrelay.rpc.logs import configure_logging
from kvrelay.rpc.settings import SECRET_VARIABLE, StartupError, require_free
from kvrelay.worker.settings import HandoffSettings, Network, WorkerSettings

if TYPE_CHECKING:
    from kvrelay.engine.engine import Engine
    from kvrelay.worker.base import BaseWorker
    from kvrelay.worker.server import WorkerServer

AllowPrefill = Annotated[
    list[str] | None,
    flag(
        "allow-prefill",
        "Connect only to prefill workers in this network. Repeat it, or use commas.",
        metavar="CIDR",
        show_default="loopback",
    ),
]

logger = logging.getLogger(__name__)

OpenWorker = Callable[["Engine", WorkerSettings], AbstractAsyncContextManager["WorkerServer"]]


@with_option_groups
def prefill(
    model: Model,
    *,
    revision: Revision = None,
    port: Port = 50061,
    name: Name = None,
    served_model_name: ServedModelName = None,
    workers_on_host: WorkersOnHost = 1,
    adapter: Adapters = None,
    engine: EngineOptions,
    listen: ListenOptions,
    cluster: ClusterOptions,
) -> None:
    """Run a prefill worker, which computes prompts and streams their KV to decode workers.

    \b
    Examples:
      kvrelay prefill HuggingFaceTB/SmolVLM-256M-Instruct --threads 4
      kvrelay prefill ./bundle --host 0.0.0.0 --kv-cache-size 1GB \\
          --mtls-cert tls.crt --mtls-key tls.key --mtls-ca ca.crt
    """
    settings = _prepare_process("prefill", name, served_model_name, port, listen, cluster, engine)
    bundle, adapters = _resolve(model, revision, engine, parse_adapters(adapter))
    if bundle.config.encoder:
        _run_encoding_worker("prefill", bundle, engine, settings, workers_on_host)
        return
    with lasting_imports():
        compile_ahead(bundle.backend, bundle.kernels, workers_on_host)
        from kvrelay.prefill.servicer import prefill_worker
        from kvrelay.rpc.tracing_export import exporting_traces

    with exporting_traces("prefill", settings.name):
        _run_worker(prefill_worker, bundle, adapters, engine, settings, workers_on_host)


@with_option_groups
def decode(
    model: Model,
    *,
    revision: Revision = None,
    port: Port = 50071,
    name: Name = None,
    served_model_name: ServedModelName = None,
    allow_prefill: AllowPrefill = None,
    local_prefill_tokens: LocalPrefillTokens = HandoffSettings.local_prefill_tokens,
    workers_on_host: WorkersOnHost = 1,
    adapter: Adapters = None,
    engine: EngineOptions,
    speculation: SpeculationOptions,
    listen: ListenOptions,
    cluster: ClusterOptions,
) -> None:
    """Run a decode worker, which takes a prompt's KV from a prefill worker and generates tokens.

    \b
    Examples:
      kvrelay decode HuggingFaceTB/SmolVLM-256M-Instruct --kv-cache-size 2GB
      kvrelay decode ./bundle --host 0.0.0.0 --allow-prefill 10.42.0.0/16 \\
          --mtls-cert tls.crt --mtls-key tls.key --mtls-ca ca.crt
    """
    settings = _prepare_process("decode", name, served_model_name, port, listen, cluster, engine)
    networks = tuple(map(_network, comma_separated(allow_prefill)))
    handoff = HandoffSettings(networks or HandoffSettings.allow_prefill, local_prefill_tokens)
    from kvrelay.hub.bundle_cache import resolve_draft_model

    bundle, adapters = _resolve(model, revision, engine, parse_adapters(adapter))
    draft = resolve_draft_model(speculation.draft_model, bundle, speculation.enabled)
    if bundle.config.encoder:
        _run_encoding_worker("decode", bundle, engine, settings, workers_on_host)
        return
    with lasting_imports():
        compile_ahead(bundle.backend, bundle.kernels, workers_on_host)
        from kvrelay.decode.servicer import decode_worker
        from kvrelay.rpc.tracing_export import exporting_traces

    worker = partial(decode_worker, handoff=handoff)
    with exporting_traces("decode", settings.name):
        _run_worker(
            worker, bundle, adapters, engine, settings, workers_on_host, speculation.enabled, draft
        )


def _resolve(
    model: str, revision: str | None, options: EngineOptions, sources: dict[str, str]
) -> tuple[Bundle, tuple[ServedAdapter, ...]]:
    """This comes before torch loads, so that a wrong name fails fast."""
    from kvrelay.hub.bundle_cache import resolve_bundle
    from kvrelay.hub.options import ExportOptions
    from kvrelay.hub.served_adapters import resolve_adapters

    export = ExportOptions(revision=revision)
    bundle = resolve_bundle(model, options.backend, export, for_adapters=bool(sources))
    return bundle, resolve_adapters(sources, bundle)


def _network(text: str) -> Network:
    try:
        return ipaddress.ip_network(text.strip())
    except ValueError:
        raise StartupError(
            f"--allow-prefill takes networks such as 10.0.0.0/8, not {shorten(text)}"
        ) from None


def _prepare_process(
    role: str,
    name: str | None,
    model_name: str | None,
    port: int,
    listen: ListenOptions,
    cluster: ClusterOptions,
    options: EngineOptions,
) -> WorkerSettings:
    """Do what must come before numpy is imported, and refuse bad settings before the slow load."""
    configure_numpy()
    exit_on_signals()
    name = name or f"{role}-{secrets.token_hex(3)}"
    configure_logging(name, listen.log_level, listen.log_format)
    if not re.fullmatch(r"[\w.-]{1,128}", name):
        raise StartupError(f"--name takes up to 128 letters, digits and ._- not {shorten(name)}")
    if not options.hang_seconds:
        raise StartupError("--hang-seconds must be above 0")
    server = listen.settings(port, cluster.tls(), cluster.secret())
    for each in (server.port, server.health_port, server.metrics_port):
        require_free(server.host, each or 0)
    remedy = f"set {SECRET_VARIABLE} or the --mtls flags on every service"
    listen.require_credentials(bool(server.tls or server.secret), remedy)
    return WorkerSettings(
        name, server, options.hang_seconds, options.disk(), checked_model_name(model_name)
    )


def _run_worker(
    open_worker: OpenWorker,
    bundle: Bundle,
    adapters: tuple[ServedAdapter, ...],
    options: EngineOptions,
    settings: WorkerSettings,
    workers_on_host: int,
    speculate: bool = False,
    draft_model: Path | None = None,
) -> None:
    """Load the model and serve it until the process is told to stop."""
    from kvrelay.engine.capacity import choose_capacity
    from kvrelay.engine.engine import Engine
    from kvrelay.worker.server import prepare_disk

    if settings.disk:
        prepare_disk(bundle, settings.disk, options.kv_dtype)
    engine_settings = options.settings(workers_on_host, speculate, draft_model, adapters)
    logger.info("%s", choose_capacity(bundle, engine_settings))
    _serve(partial(open_worker, Engine.load(bundle, engine_settings), settings))


def _run_encoding_worker(
    role: str, bundle: Bundle, options: EngineOptions, settings: WorkerSettings, on_host: int
) -> None:
    with lasting_imports():
        compile_ahead(bundle.backend, bundle.kernels, on_host)
        from kvrelay.engine.encoding import EncodingEngine
        from kvrelay.rpc.tracing_export import exporting_traces
        from kvrelay.worker.encoding import encoding_worker

    with exporting_traces(role, settings.name):
        _serve(
            partial(
                encoding_worker, role, EncodingEngine(bundle, options.settings(on_host)), settings
            )
        )


def _serve(open_worker: Callable[[], AbstractAsyncContextManager["BaseWorker[Any]"]]) -> None:
    import asyncio

    from kvrelay.rpc.server import serve_until_stopped

    # A full collection would otherwise walk all of torch's objects between two tokens.
    gc.freeze()

    async def serve() -> None:
        async with open_worker() as worker:
            await serve_until_stopped(worker.server, name=worker.name)

    asyncio.run(serve())
