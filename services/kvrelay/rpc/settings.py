"""Where a server listens and how it is secured. Light to import, for the command line."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from kvrelay.core.errors import KvrelayError
from kvrelay.rpc.credentials import ClusterSecret

_AS_SAVED = "PEM must be UTF-8, with no blank line inside a block"


class StartupError(KvrelayError):
    """A service cannot start with the settings that it was given."""


@dataclass(frozen=True)
class Tls:
    """PEM files. With `ca` it is mutual: each end needs a certificate that `ca` signed.

    Workers are dialled by IP address, so callers verify `server_name` in its place.
    """

    cert: Path
    key: Path
    ca: Path | None = None
    server_name: str = "kvrelay"

    def __post_init__(self) -> None:
        # gRPC would report any of these faults as a failure to bind.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password=b"")
        except OSError as error:
            raise StartupError(
                f"{self.cert} and {self.key} are not a PEM certificate and its unencrypted key: "
                f"{error.strerror}; {_AS_SAVED}"
            ) from error
        try:
            if self.ca:
                context.load_verify_locations(self.ca)
        except OSError as error:
            raise StartupError(
                f"{self.ca} is not a PEM certificate: {error.strerror}; {_AS_SAVED}"
            ) from error


@dataclass(frozen=True)
class ServerSettings:
    """A port of 0 takes a free one; a port of None is not opened."""

    host: str = "127.0.0.1"
    port: int = 0
    health_port: int | None = None
    metrics_port: int | None = None
    tls: Tls | None = None
    secret: ClusterSecret | None = None  # which every call must then carry
    drain_seconds: float = 20.0
    unread_seconds: float = 30.0
    ready_file: Path | None = None
    supervised: bool = False
