"""The flags that the server commands share. Each also reads a KVRELAY_* variable."""

import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from kvrelay.cli.options.flags import flag, port_flag, seconds_flag
from kvrelay.core.bundle import BackendName
from kvrelay.core.errors import shorten
from kvrelay.core.settings_file import MAX_NAME_CHARACTERS, is_name
from kvrelay.rpc.settings import (
    SECRET_VARIABLE,
    ClusterSecret,
    ServerSettings,
    StartupError,
    Tls,
    is_loopback,
)

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]
Model = Annotated[
    str,
    typer.Argument(
        envvar="KVRELAY_MODEL", help="A model or a bundle: its Hugging Face id or folder."
    ),
]
Revision = Annotated[
    str | None,
    flag(
        "revision",
        "A branch, tag or commit of a Hugging Face id.",
        metavar="REV",
        show_default="main",
    ),
]
Backend = Annotated[
    BackendName | None,
    flag("backend", "What runs the model.", show_default="the bundle's, or executorch"),
]
Port = Annotated[int, port_flag("port", "The gRPC port.")]
ServedModelName = Annotated[
    str | None,
    flag(
        "served-model-name",
        "The model's name in requests, answers, /v1/models and status.",
        metavar="NAME",
        show_default="its Hugging Face id, or the name that it was exported under",
    ),
]
ChatTemplateFile = Annotated[
    Path | None,
    flag(
        "chat-template",
        "A Jinja chat template, or a .json file that has one as chat_template.",
        metavar="FILE",
        show_default="the model's",
    ),
]


@dataclass(frozen=True)
class ListenOptions:
    host: Annotated[str, flag("host", "The address to listen on.")] = ServerSettings.host
    auth: Annotated[
        bool, flag("auth/--no-auth", "Refuse to listen beyond loopback without credentials.")
    ] = True
    health_port: Annotated[
        int | None, port_flag("health-port", "Also answer health checks here, without TLS.")
    ] = None
    metrics_port: Annotated[
        int | None, port_flag("metrics-port", "Serve Prometheus metrics here, at /metrics.")
    ] = None
    drain_seconds: Annotated[
        float, seconds_flag("drain-seconds", "How long open streams get to finish after SIGTERM.")
    ] = ServerSettings.drain_seconds
    unread_seconds: Annotated[
        float,
        seconds_flag("unread-seconds", "End a stream that the client has not read for this long."),
    ] = ServerSettings.unread_seconds
    ready_file: Annotated[
        Path | None, flag("ready-file", "Once ready, write the pid and ports here as JSON.")
    ] = None
    supervised: Annotated[
        bool,
        flag("supervised", "Once ready, print the pid and ports; stop when standard input closes."),
    ] = False
    log_level: Annotated[LogLevel, flag("log-level", "How much to log.", case_sensitive=False)] = (
        "info"
    )
    log_format: Annotated[
        LogFormat,
        flag("log-format", "Plain text, or one JSON object per line.", case_sensitive=False),
    ] = "text"

    @property
    def address(self) -> str:
        """`::` is every address of both families, or of IPv4 on a host that has no IPv6."""
        host = self.host.strip("[]")
        return "0.0.0.0" if host == "::" and not socket.has_dualstack_ipv6() else host

    def require_credentials(self, has_credentials: bool, remedy: str) -> None:
        if self.auth and not has_credentials and not is_loopback(self.address):
            raise StartupError(
                f"anyone who can reach {self.address} could use this service; {remedy}, "
                "or give --no-auth if the network keeps others out"
            )

    def settings(
        self, port: int, tls: Tls | None, secret: ClusterSecret | None = None
    ) -> ServerSettings:
        return ServerSettings(
            host=self.address,
            port=port,
            health_port=self.health_port,
            metrics_port=self.metrics_port,
            tls=tls,
            secret=secret,
            drain_seconds=self.drain_seconds,
            unread_seconds=self.unread_seconds,
            ready_file=self.ready_file,
            supervised=self.supervised,
        )


@dataclass(frozen=True)
class ClusterOptions:
    """How the gateway and the workers authenticate one another."""

    cluster_secret_file: Annotated[
        Path | None,
        flag(
            "cluster-secret-file",
            "A file with the secret that authenticates calls to workers. Overrides "
            f"{SECRET_VARIABLE}.",
        ),
    ] = None
    mtls_cert: Annotated[
        Path | None, flag("mtls-cert", "This service's certificate, for calls between services.")
    ] = None
    mtls_key: Annotated[Path | None, flag("mtls-key", "The key of --mtls-cert.")] = None
    mtls_ca: Annotated[
        Path | None, flag("mtls-ca", "The CA that signs every service's certificate.")
    ] = None
    mtls_name: Annotated[
        str, flag("mtls-name", "The name that a worker's certificate must have.")
    ] = Tls.server_name

    def secret(self) -> ClusterSecret | None:
        return ClusterSecret.load(self.cluster_secret_file)

    def tls(self) -> Tls | None:
        if self.mtls_cert and self.mtls_key and self.mtls_ca:
            return Tls(self.mtls_cert, self.mtls_key, self.mtls_ca, self.mtls_name)
        if self.mtls_cert or self.mtls_key or self.mtls_ca:
            raise StartupError("mutual TLS needs all of --mtls-cert, --mtls-key and --mtls-ca")
        return None


def checked_model_name(name: str | None) -> str:
    """Empty if --served-model-name was not given."""
    if name is None or is_name(name):
        return name or ""
    raise StartupError(
        f"--served-model-name takes 1 to {MAX_NAME_CHARACTERS} printable characters, "
        f"not {shorten(name)}"
    )


def exit_on_signals() -> None:
    """While a service loads it has nothing to drain, so being told to stop is a clean exit."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    # SIGHUP asks for the files of settings to be read again, which starting to serve does anyway.
    signal.signal(signal.SIGHUP, lambda *_: None)
