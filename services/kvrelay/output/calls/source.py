"""Bytes that arrive bit by bit, for parsers that are generators and yield to wait for more."""

import re
from collections.abc import Generator
from typing import TypeVar

from kvrelay.prompt.tokenizer.spelling import overlap

T = TypeVar("T")
Parsing = Generator[None, None, T]

_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_ESCAPES = {b'"': b'\\"', b"\\": b"\\\\", b"\n": b"\\n", b"\r": b"\\r", b"\t": b"\\t"}


class Source:
    """`unread` is what has arrived, and `json` is what a parser has made of the rest."""

    def __init__(self) -> None:
        self.unread = b""
        self.json = b""

    def take(self, count: int) -> bytes:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def match(self, pattern: re.Pattern[bytes]) -> Parsing[bytes]:
        while not (found := pattern.match(self.unread)):
            yield
        return self.take(found.end())

    def peek(self, count: int) -> Parsing[bytes]:
        while len(self.unread) < count:
            yield
        return self.unread[:count]

    def skip(self, *options: bytes) -> Parsing[bytes | None]:
        """Take the one of these that comes next, or nothing if none does."""
        while any(option.startswith(self.unread) for option in options):
            if self.unread in options:
                break
            yield
        found = next((option for option in options if self.unread.startswith(option)), None)
        return found and self.take(len(found))

    def until(self, end: bytes) -> Parsing[bytes]:
        """Take all up to `end`, and that too."""
        while (at := self.unread.find(end)) < 0:
            yield
        return self.take(at + len(end))[:at]

    def string_until(self, end: bytes, padding: bytes = b"") -> Parsing[None]:
        """Write all up to `end` as a JSON string, as it comes, less any `padding` before `end`."""
        self.json += b'"'
        while (at := self.unread.find(end)) < 0:
            kept = max(overlap(self.unread, end), overlap(self.unread, padding + end))
            self.json += escaped(self.take(len(self.unread) - kept))
            yield
        self.json += escaped(self.take(at + len(end))[:at].removesuffix(padding)) + b'"'


def escaped(text: bytes) -> bytes:
    return _NEEDS_ESCAPE.sub(lambda it: _ESCAPES.get(it[0], b"\\u%04x" % ord(it[0])), text)
