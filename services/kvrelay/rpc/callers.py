"""Who a request came from, so that every service can share itself out fairly.

A caller is an API key or, where there are none, a client's connection. Workers are told only a
digest of either.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kvrelay.core.fairness import KEY_PREFIX, is_key
from kvrelay.rpc.calls import Context

CALLER_KEY = "kvrelay-caller"

_caller: ContextVar[str] = ContextVar("caller", default="")


@contextmanager
def caller_scope(peer: object, key: str = "") -> Iterator[None]:
    """On a gateway: the current request came from `peer`, with this accepted API key if any."""
    outer = _caller.get()
    digest = hashlib.blake2b((key or str(peer)).encode(), digest_size=16, person=b"caller")
    _caller.set(KEY_PREFIX * bool(key) + digest.hexdigest())
    try:
        yield
    finally:
        _caller.set(outer)


def current_caller() -> str:
    return _caller.get()


def current_key() -> str:
    """What stands for the current request's API key. Empty on a gateway that has no keys."""
    return caller if is_key(caller := _caller.get()) else ""


def caller_of(context: Context) -> str:
    """On a worker."""
    return str(dict(context.invocation_metadata() or ()).get(CALLER_KEY, ""))
