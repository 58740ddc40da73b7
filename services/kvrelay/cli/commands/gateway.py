"""`kvrelay gateway`: the public API, in front of workers that run elsewhere."""

import re
import resource
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvrelay.cli.options.flags import flag, port_flag, with_option_groups
from kvrelay.cli.options.gateway import GatewayOptions
from kvrelay.cli.options.models import ModelsFile, read_wanted
from kvrelay.cli.options.server import (
    Backend,
    ClusterOptions,
    ListenOptions,
    Port,
    Revision,
    exit_on_signals,
)
from kvrelay.cli.start_up import lasting_imports
from kvrelay.core.bundle import PROMPT_FOLDER
from kvrelay.rpc.settings import StartupError

_ADDRESS_HELP = "workers: HOST:PORT for one, or dns:///NAME:PORT for every address of a name."
_NO_DECODE = "give the address of a worker with --decode"


class AddressListCommand(TyperCommand):
    """Reads `--decode A B` as `--decode A --decode B`. An option otherwise takes one value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for arg in args:
            listing = len(expanded) > 1 and expanded[-2] in ("--prefill", "--decode")
            if listing and re.fullmatch(r"[^-].*:\d+", arg):
                expanded.append(expanded[-2])
            expanded.append(arg)
        return super().parse_args(ctx, expanded)


@with_option_groups
def command(
    *,
    model: Annotated[
        str | None,
        typer.Argument(
            envvar="KVRELAY_MODEL",
            help="Serve only this Hugging Face id, local folder or bundle, and its adapters.",
            show_default="whatever the workers run",
        ),
    ] = None,
    revision: Revision = None,
    models: ModelsFile = None,
    prefill: Annotated[
        list[str] | None, flag("prefill", f"Prefill {_ADDRESS_HELP}", metavar="ADDR...")
    ] = None,
    decode: Annotated[
        list[str] | None, flag("decode", f"Decode {_ADDRESS_HELP}", metavar="ADDR...")
    ] = None,
    port: Port = 50051,
    http_port: Annotated[
        int | None, port_flag("http-port", "Also serve the HTTP APIs here.")
    ] = None,
    backend: Backend = None,
    listen: ListenOptions,
    options: GatewayOptions,
    cluster: ClusterOptions,
    # For `serve`: the descriptor of a socket that says which models and workers there are.
    hosted: Annotated[int | None, typer.Option("--hosted", hidden=True)] = None,
    keys_backup: Annotated[Path | None, typer.Option("--keys-backup", hidden=True)] = None,
) -> None:
    """Serve the public API, and route requests to prefill and decode workers.

    Without MODEL, it serves every model that its workers run, or those that --models names.
    Without --prefill, the decode workers compute the prompts. An embedder or a reranker runs on
    workers of either role.

    \b
    Examples:
      kvrelay gateway --prefill 127.0.0.1:50061 --decode 127.0.0.1:50071 127.0.0.1:50072
      kvrelay gateway ./bundle --host 0.0.0.0 --api-key-file keys.txt \\
        --prefill dns:///prefill:50061 --decode dns:///decode:50071
    """
    exit_on_signals()
    if not (decode or prefill or hosted):
        raise StartupError(_NO_DECODE)
    if models and (model or options.served_model_name):
        raise StartupError("with --models, put every model and its name in that file")
    if revision is not None and not model:
        raise StartupError("--revision is for MODEL; give that too, or leave it out")
    with lasting_imports():
        import asyncio

        from kvrelay.gateway.fleet.pools import WorkerAddress
        from kvrelay.gateway.models.discovered import DiscoveredCatalog, WantedFile
        from kvrelay.gateway.models.hosted import HostedCatalog
        from kvrelay.gateway.service import Catalog, GatewayPlan, run_gateway
        from kvrelay.hub.bundle_cache import resolve_bundle
        from kvrelay.hub.options import ExportOptions
        from kvrelay.rpc.logs import configure_logging
        from kvrelay.rpc.settings import require_free
        from kvrelay.rpc.tracing_export import exporting_traces

        if http_port is not None:  # the service would import it only after the wait below
            import_module("kvrelay.gateway.http.server")

    def targets(values: list[str]) -> list[WorkerAddress]:
        return [WorkerAddress.parse(text.strip()) for value in values for text in value.split(",")]

    configure_logging("gateway", listen.log_level, listen.log_format)
    plan = GatewayPlan(
        prefill=targets(prefill or []),
        decode=targets(decode or []),
        server=listen.settings(port, options.tls()),
        settings=options.settings(listen.unread_seconds),
        keys=options.keys(listen, keys_backup),
        worker_tls=cluster.tls(),
        worker_secret=cluster.secret(),
        http_port=http_port,
    )
    naming = options.naming()
    for wanted in filter(None, (port, http_port, listen.health_port, listen.metrics_port)):
        require_free(plan.server.host, wanted)
    _allow_many_connections()
    export = ExportOptions(revision=revision)
    bundle = resolve_bundle(model, backend, export, only=PROMPT_FOLDER) if model else None
    if bundle and not (bundle.config.encoder or decode):
        raise StartupError(_NO_DECODE)
    file = WantedFile(models, partial(read_wanted, naming=naming)) if models else None
    catalog: Catalog = HostedCatalog(hosted) if hosted else DiscoveredCatalog(naming, bundle, file)
    with exporting_traces("gateway"):
        asyncio.run(run_gateway(catalog, plan))


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is below the gateway's own on connections."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower limit than the one that it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
