"""`kvrelay gateway`: the public API, in front of workers that run elsewhere."""

import os
import re
import resource
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kvrelay.cli.options.flags import flag, port_flag, with_option_groups
from kvrelay.cli.options.gateway import GatewayOptions
from kvrelay.cli.options.server import (
    Backend,
    ClusterOptions,
    ListenOptions,
    Model,
    Port,
    exit_on_signals,
)
from kvrelay.cli.start_up import lasting_imports
from kvrelay.core.bundle import DEFAULT_MODEL, PROMPT_FOLDER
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
    model: Model = DEFAULT_MODEL,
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
    # For `serve`: load, and then open no port until a byte comes on standard input.
    held: Annotated[bool, typer.Option("--held", hidden=True)] = False,
) -> None:
    """Serve the public API, and route requests to prefill and decode workers.

    Without --prefill, the decode workers compute the prompts. An embedder or a reranker runs on
    workers of either role.

    \b
    Examples:
      kvrelay gateway --prefill 127.0.0.1:50061 --decode 127.0.0.1:50071 127.0.0.1:50072
      kvrelay gateway ./bundle --host 0.0.0.0 --api-key-file keys.txt \\
        --prefill dns:///prefill:50061 --decode dns:///decode:50071
    """
    exit_on_signals()
    if not (decode or prefill):
        raise StartupError(_NO_DECODE)
    with lasting_imports():
        import asyncio

        from kvrelay.gateway.fleet.pools import WorkerAddress
        from kvrelay.gateway.service import GatewayPlan, run_gateway
        from kvrelay.hub.bundle_cache import resolve_bundle
        from kvrelay.prompt.encoder_prompter import EncoderPrompter
        from kvrelay.prompt.prompter import Prompter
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
        keys=options.keys(listen),
        worker_tls=cluster.tls(),
        worker_secret=cluster.secret(),
        http_port=http_port,
    )
    template, overrides = options.template(), options.sampling_overrides()
    for wanted in filter(None, (port, http_port, listen.health_port, listen.metrics_port)):
        require_free(plan.server.host, wanted)
    _allow_many_connections()
    bundle = resolve_bundle(model, backend)
    bundle.verify(PROMPT_FOLDER)  # the only files that a gateway reads
    prompter: Prompter | EncoderPrompter
    if bundle.config.encoder:
        prompter = EncoderPrompter(bundle.config, bundle.prompt_folder)
    elif decode:
        prompter = Prompter.from_bundle(
            bundle, chat_template=template, sampling_overrides=overrides
        )
    else:
        raise StartupError(_NO_DECODE)
    if held and not os.read(sys.stdin.fileno(), 1):
        return  # the supervisor has gone
    with exporting_traces("gateway"):
        asyncio.run(run_gateway(bundle, prompter, plan))


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is below the gateway's own on connections."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower limit than the one that it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
