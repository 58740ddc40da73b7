"""Who a request came from, so that every service can share itself out fairly.

A caller is one client connection. Workers are told only a digest of its address.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kvrelay.rpc.calls import Context

CALLER_KEY = "kvrelay-caller"

_caller: ContextVar[str] = ContextVar("caller", default="")


@contextmanager
def caller_scope(peer: object) -> Iterator[None]:
    """On a gateway: the current request came over the connection from `peer`."""
    outer = _caller.get()
    _caller.set(hashlib.blake2b(str(peer).encode(), digest_size=8).hexdigest())
    try:
        yield
    finally:
        _caller.set(outer)


def current_caller() -> str:
    return _caller.get()


def caller_of(context: Context) -> str:
    """On a worker."""
    return str(dict(context.invocation_metadata() or ()).get(CALLER_KEY, ""))
