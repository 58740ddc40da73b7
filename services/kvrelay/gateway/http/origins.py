"""Keeps web pages from using a gateway through the browser of someone who can reach it."""

import ipaddress
import re
from collections.abc import Collection

from kvrelay.core.errors import shorten
from kvrelay.rpc.errors import ForbiddenError


def check_origin(origin: str | None, allowed: Collection[str]) -> None:
    """A page can post without asking first, as text/plain. It cannot leave out its Origin."""
    if origin is not None and origin not in allowed and "*" not in allowed:
        raise ForbiddenError(
            f"pages from {shorten(origin, 200)} may not call this server; "
            "list that origin in --cors-origin"
        )


def check_host(host: str | None, allowed: Collection[str] | None) -> None:
    """A page that points its own name at this address (DNS rebinding) sends that name as Host."""
    if host is None or allowed is None or "*" in allowed:
        return
    name = host_name(host)
    if name not in allowed and not _is_loopback(name):
        raise ForbiddenError(
            f"this server does not answer to the name {shorten(name, 200)}; "
            "call it as localhost, or list that name in --allowed-host"
        )


def host_name(host: str) -> str:
    """Without a port, brackets or a final dot, and in lower case."""
    match = re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::\d*)?", host.strip().lower())
    return (match[1] or match[2] or "").removesuffix(".") if match else host


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
