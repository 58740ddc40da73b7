"""Decides whether a call that lost its gateway is sent again, and when. It does no I/O."""

import time
from typing import Any

import grpc

from kvrelay.client.connection import Connection
from kvrelay.client.errors import (
    CancelledError,
    ClientError,
    OverloadedError,
    UnavailableError,
    from_rpc_error,
    never_arrived,
)

_FIRST_PAUSE_SECONDS = 0.02
_MAX_PAUSE_SECONDS = 0.5
_REFUSAL_SECONDS = 1.0  # a drain that answers this soon has refused the call, and not ended it
_REFUSED_WAIT_SECONDS = 3.0  # for a balancer to notice. A call that is refused has lost nothing
_LONG_TRIES = 3
# What a broken connection looks like, directly or through a proxy.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED)


class Patience:
    """One call's deadline, and its wait since it last got anywhere.

    Work that `has_begun` also waits for a gateway that cannot be reached at all, and with
    `outwaits_workers` for one that has no worker.
    """

    def __init__(
        self,
        connection: Connection,
        timeout: float | None,
        *,
        has_begun: bool = False,
        outwaits_workers: bool = False,
    ) -> None:
        self._connection = connection
        self._outwaits_workers = outwaits_workers
        self._sent_at = time.monotonic()
        timeout = connection.call_options(timeout)["timeout"]
        self._deadline = None if timeout is None else self._sent_at + timeout
        self._has_begun = has_begun or outwaits_workers
        self._outage: ClientError | None = None  # the error that began it
        self._gives_up_at = self._pause = 0.0
        self._long_tries = 0

    def time_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0.0)

    def next_call(self, *metadata: tuple[str, str]) -> dict[str, Any]:
        """The options of a call that is about to be made."""
        if self._connection.closed.is_set():
            raise CancelledError("the client is closed")
        self._sent_at = time.monotonic()
        return self._connection.call_options(self.time_left(), *metadata)

    def note_progress(self) -> None:
        self._has_begun, self._outage, self._long_tries = True, None, 0

    def pause_after(self, failure: grpc.RpcError | None) -> float:
        """Seconds until the next try, or raises. None stands for a stream that ended too soon."""
        now, wait = time.monotonic(), self._connection.resume_wait
        error = error_of(failure, self._connection.target)
        if self._connection.closed.is_set() or not self._may_pass(failure, error):
            raise error
        if self._outage is None:
            is_refusal = _is_drain(failure) and now - self._sent_at < _REFUSAL_SECONDS
            wait = min(wait, _REFUSED_WAIT_SECONDS) if is_refusal and not self._has_begun else wait
            self._outage, self._gives_up_at, self._pause = error, now + wait, _FIRST_PAUSE_SECONDS
        elif now - self._sent_at > wait and self._long_tries < _LONG_TRIES:
            # It outlasted the wait, as a long prompt does, so this is another outage.
            self._gives_up_at, self._long_tries = now + wait, self._long_tries + 1
        self._has_begun = True
        pause, self._pause = self._pause, min(self._pause * 2, _MAX_PAUSE_SECONDS)
        if now + pause >= min(self._gives_up_at, self._deadline or self._gives_up_at):
            raise self._outage
        return pause

    def _may_pass(self, failure: grpc.RpcError | None, error: ClientError) -> bool:
        if failure is None or _is_drain(failure):
            return True
        if not _has_trailer(failure, "kvrelay-origin"):
            return failure.code() in _BROKEN and (self._has_begun or not never_arrived(failure))
        if isinstance(error, OverloadedError):  # by all the others whose gateway was lost
            return self._outage is not None
        return self._outwaits_workers and isinstance(error, UnavailableError)


def _is_drain(failure: grpc.RpcError | None) -> bool:
    return failure is not None and _has_trailer(failure, "kvrelay-draining")


def _has_trailer(failure: grpc.RpcError, key: str) -> bool:
    return key in dict(failure.trailing_metadata() or ())


def error_of(failure: grpc.RpcError | None, target: str) -> ClientError:
    if failure is None:
        return UnavailableError("the stream ended before the answer did")
    error = from_rpc_error(failure, target)
    # As if raised `from None` in its handler, since a caller may read gRPC's status there.
    error.__context__, error.__suppress_context__ = failure, True
    return error
