"""Bounds the requests that the gateway holds, and refuses the rest at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.core.errors import OverloadedError


class Admission:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests = max_requests
        self._max_bytes = max_bytes
        self._bytes = 0
        self.active = 0

    @contextmanager
    def place(self, size: int) -> Iterator[None]:
        """Hold a place for a request of `size` bytes."""
        if self.active >= self._max_requests:
            raise OverloadedError(
                f"the gateway is at its limit of {self._max_requests} requests; try again later"
            )
        if self._bytes + size > self._max_bytes:
            raise OverloadedError("the gateway's memory for prompts is full; try again later")
        self.active += 1
        self._bytes += size
        try:
            yield
        finally:
            self.active -= 1
            self._bytes -= size
