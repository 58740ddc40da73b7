"""Addresses to listen on."""

import ipaddress
import socket

from kvrelay.rpc.settings import StartupError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def require_free(host: str, port: int) -> None:
    """Raise StartupError with the system's reason, which gRPC keeps to itself.

    A name is checked at each of its addresses, because gRPC is content to get any one of them.
    """
    try:
        for family, address in _resolve(host):
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((address, port))
    except OSError as error:
        raise cannot_listen(host, port, error.strerror) from error


def cannot_listen(host: str, port: int, reason: str | None) -> StartupError:
    return StartupError(f"cannot listen on {join_address(host, port)}: {reason}")


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(address).is_loopback for _, address in _resolve(host))
    except OSError as error:
        raise StartupError(f"cannot listen on {host}: {error.strerror}") from error


def _resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    if host == "localhost":
        # Hosts without IPv6 often still list ::1 under this name.
        return [(socket.AF_INET, "127.0.0.1")]
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, "not a host name") from error
    return [(family, str(address[0])) for family, _, _, _, address in found]
