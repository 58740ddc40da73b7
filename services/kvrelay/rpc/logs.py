"""Logging, with one id that follows a request through every service."""

import faulthandler
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kvrelay.rpc.json_logs import JsonFormatter, capture_standard_error
from kvrelay.rpc.tracing import current_span

REQUEST_ID_KEY = "x-request-id"

_request_id: ContextVar[str] = ContextVar("request_id", default="-")
_PLAIN_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
# From the first quote that opens to the last that closes or was cut short.
_QUOTED = re.compile(r"""(?:(?<!\w)b?'|")(?:.*(?:['"]|\.\.\.)|.*)""", re.DOTALL)


@contextmanager
def request_scope(given: str | bytes | None = None) -> Iterator[str]:
    """Name the current request. A `given` id is kept if it is safe in a log line and a header."""
    name = given if isinstance(given, str) and _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
    outer = _request_id.get()
    _request_id.set(name)
    try:
        yield name
    finally:
        # Not `reset`, which fails if an async generator is closed from another task.
        _request_id.set(outer)


def request_id() -> str:
    """The current request's id, or "-" outside one."""
    return _request_id.get()


def request_metadata() -> tuple[tuple[str, str], ...]:
    """The metadata that carries the current request's id and span to the next service."""
    return ((REQUEST_ID_KEY, request_id()), *current_span().metadata())


def without_quotes(message: str) -> str:
    """An error's cause, fit for a log. Whatever a user wrote is in quotes in a message."""
    return " ".join(_QUOTED.sub("[...]", message, count=1).split())[:300]


def configure_logging(service: str, level: str = "info", format: str = "text") -> None:
    """Log to standard error, each line with the service's name and the request's id."""

    def label(record: logging.LogRecord) -> bool:
        record.service, record.request_id = service, request_id()
        return True

    faulthandler.enable()  # or a crash in native code would leave no line at all
    handler = logging.StreamHandler()
    handler.addFilter(label)
    layout = "%(asctime)s %(levelname)s %(service)s [%(request_id)s] %(message)s"
    if format == "json":
        handler.setFormatter(JsonFormatter())
        capture_standard_error(handler)
    # Libraries stay at WARNING: their debug output can hold prompts and keys.
    logging.basicConfig(format=layout, handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("kvrelay").setLevel(level.upper())
