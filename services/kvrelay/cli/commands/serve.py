"""`kvrelay serve`: a gateway and its models' workers on one host."""

import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import Annotated

import typer

from kvrelay.cli.options.export import ExportFlags
from kvrelay.cli.options.flags import as_flags, flag, parse_size, port_flag, with_option_groups
from kvrelay.cli.options.gateway import KEYS_VARIABLE, SUPERVISED_FAILOVER_WAIT, GatewayOptions
from kvrelay.cli.options.models import (
    AdapterSpec,
    GroupOptions,
    ModelOptions,
    ModelsFile,
    ModelSpec,
    read_specs,
)
from kvrelay.cli.options.server import ListenOptions, Model, Port, exit_on_signals
from kvrelay.cli.options.worker import Adapters, EngineOptions, SpeculationOptions, parse_adapters
from kvrelay.core.bundle import DEFAULT_MODEL
from kvrelay.rpc.settings import (
    SECRET_VARIABLE,
    ClusterSecret,
    StartupError,
    fresh_secret,
    require_free,
    reserve_port,
)

_HTTP_PORT = 8000
# The flags that can be meant for only one model.
_FOR_ONE_MODEL = (
    *("served_model_name", "chat_template", "draft_model"),
    *("base", "revision", "params", "tokenizer", "metadata"),
)
_GATEWAY_PASSES_ON = dict.fromkeys(("served_model_name", "chat_template", "sampling_defaults"))


@with_option_groups
def command(
    invocation: typer.Context,
    model: Model = DEFAULT_MODEL,
    more: Annotated[
        list[str] | None,
        typer.Argument(help="Further models, each served under its id."),
    ] = None,
    *,
    models: ModelsFile = None,
    adapter: Adapters = None,
    group: GroupOptions,
    max_memory: Annotated[
        int | None,
        flag(
            "max-memory",
            "The memory that all the workers share, such as 24GB. On-demand models keep within it.",
            parser=parse_size,
            metavar="SIZE",
            show_default="80% of the host's or container's",
        ),
    ] = None,
    port: Port = 50051,
    http_port: Annotated[
        int | None,
        port_flag(
            "http-port", f"The port of the HTTP APIs; by default {_HTTP_PORT} if it is free."
        ),
    ] = None,
    http: Annotated[bool, flag("http/--no-http", "Serve OpenAI's and Anthropic's APIs.")] = True,
    worker_metrics_port: Annotated[
        int | None, port_flag("worker-metrics-port", "The first of the workers' metrics ports.")
    ] = None,
    engine: EngineOptions,
    speculation: SpeculationOptions,
    export: ExportFlags,
    listen: ListenOptions,
    options: GatewayOptions,
) -> None:
    """Start a gateway and workers as separate processes, and restart those that fail.

    The engine's flags apply to each worker. Unless --threads is given, each model's workers share
    the cores evenly, and unless --kv-cache-size is, the memory. They listen on loopback whatever
    --host is, and take calls only from this command's own processes.

    \b
    Examples:
      kvrelay serve
      kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct --prefill 1 --decode 2
      kvrelay serve ibm-granite/granite-4.0-350m sentence-transformers/all-MiniLM-L6-v2
      kvrelay serve --models models.toml --tenants tenants.toml
      kvrelay serve ./bundle --prefill 0 --threads 2
    """
    exit_on_signals()
    import asyncio

    from kvrelay.cli.serving.gateway_link import GatewayChild
    from kvrelay.cli.serving.group import Launch
    from kvrelay.cli.serving.supervisor import Supervisor
    from kvrelay.core.resources import usable_memory
    from kvrelay.engine.capacity import WORKERS_PART
    from kvrelay.rpc.logs import configure_logging

    configure_logging("serve", listen.log_level, listen.log_format)
    # The gateway would refuse these too, but only after the workers had loaded.
    settings = listen.settings(port, options.tls())
    host = settings.host
    options.keys(listen)
    options.settings(listen.unread_seconds)
    if options.failover_wait is None:
        options = replace(options, failover_wait=SUPERVISED_FAILOVER_WAIT)
    _require_ports(host, port, http_port if http else None, listen.health_port, listen.metrics_port)

    origin = invocation.get_parameter_source("model")
    is_named = origin is not None and origin.name == "COMMANDLINE"
    sources = [model, *(more or ())] if is_named or not models else []
    secret = fresh_secret()  # other users of the host can reach loopback too
    with ExitStack() as held:
        if engine.priority_lock is None:
            lock = held.enter_context(NamedTemporaryFile(prefix="kvrelay-", suffix=".lock"))
            engine = replace(engine, priority_lock=Path(lock.name))
        defaults = ModelOptions(group, engine, speculation, export)
        read = partial(_specs, sources, models, parse_adapters(adapter), defaults, options)
        specs = read()
        public = as_flags(
            port=port or reserve_port(host, held),
            http_port=_http_port(host, http_port, port, held) if http else None,
            **vars(listen) | {"ready_file": None, "supervised": None},
            **vars(options) | _GATEWAY_PASSES_ON,
        )
        common = {
            name: getattr(listen, name) for name in ("log_level", "log_format", "drain_seconds")
        }
        launch = Launch(
            as_flags(**common), _environment(secret), ClusterSecret.of(secret), worker_metrics_port
        )
        gateway = GatewayChild(
            ["gateway", *public],
            _environment(secret, KEYS_VARIABLE),
            held.enter_context(TemporaryFile()).fileno(),
        )
        memory = max_memory or int(usable_memory() * WORKERS_PART)
        asyncio.run(Supervisor(specs, read, models, gateway, launch, memory, settings).run())


def _specs(
    sources: list[str],
    file: Path | None,
    adapters: dict[str, str],
    defaults: ModelOptions,
    options: GatewayOptions,
) -> list[ModelSpec]:
    if file and (sources or adapters):
        raise StartupError("with --models, put every model and adapter in that file")
    if file or len(sources) > 1:
        given = vars(options) | vars(defaults.speculation) | vars(defaults.export)
        if name := next((it for it in _FOR_ONE_MODEL if given[it] is not None), None):
            raise StartupError(
                f"--{name.replace('_', '-')} is for one model; set it for each in a --models file"
            )
    naming = options.naming()
    if file:
        return read_specs(file, defaults, naming)
    if twice := next((it for it in sources if sources.count(it) > 1 or it in adapters), None):
        raise StartupError(f"the name {twice} is given twice")
    if naming.name in adapters:
        raise StartupError(f"the name {naming.name} is given twice")
    specs = [ModelSpec(naming, source, defaults) for source in sources]
    for name, source in adapters.items():
        _base_of(name, source, specs).adapters.append(
            AdapterSpec(replace(naming, name=name), source)
        )
    return specs


def _base_of(name: str, source: str, specs: list[ModelSpec]) -> ModelSpec:
    """Of several models, the one that the adapter says it was trained on."""
    from kvrelay.hub.bundles import source_model
    from kvrelay.hub.served_adapters import recorded_base

    if len(specs) == 1:
        return specs[0]
    base = recorded_base(source)
    # A bundle's manifest may have to be fetched, so the names as they were given come first.
    for name_of in str, source_model:
        for spec in specs:
            if base and _is_same_model(name_of(spec.source), base):
                return spec
    raise StartupError(
        f"the adapter {name} is for {base or 'a model that it does not name'}, which is not among "
        "these models; give its base in a --models file"
    )


def _is_same_model(one: str, other: str) -> bool:
    return one.lower() == other.lower() or Path(one).resolve() == Path(other).resolve()


def _environment(secret: str, *kept: str) -> dict[str, str]:
    """A child's environment. Flags' variables are dropped, or all would share KVRELAY_PORT."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("KVRELAY_") or name in ("KVRELAY_CACHE", *kept)
    } | {SECRET_VARIABLE: secret}


def _require_ports(host: str, *ports: int | None) -> None:
    fixed = [port for port in ports if port]
    for port in fixed:
        if fixed.count(port) > 1:
            raise StartupError(f"port {port} is given for two purposes")
    for port in fixed or [0]:
        require_free(host, port)


def _http_port(host: str, wanted: int | None, grpc_port: int, held: ExitStack) -> int:
    if wanted is not None:
        return wanted or reserve_port(host, held)
    try:
        _require_ports(host, _HTTP_PORT, grpc_port)
    except StartupError as error:
        print(f"kvrelay: {error}; HTTP takes a free port", file=sys.stderr)
        return reserve_port(host, held)
    return _HTTP_PORT
