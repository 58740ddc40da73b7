"""Reads a file in OpenAI's batch format, one line at a time."""

import codecs
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kvrelay.core import limits
from kvrelay.core.errors import KvrelayError, shorten
from kvrelay.core.validation import is_deeper

Json = dict[str, Any]

GENERATING_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
URLS = (*GENERATING_URLS, "/v1/embeddings", "/v1/rerank")
MAX_LINE_BYTES = limits.MAX_REQUEST_BYTES
MAX_CUSTOM_ID_CHARACTERS = 1024
_FIELDS = ("custom_id", "method", "url", "body")
# Some way below Python's recursion limit, so that a line that was read can always be encoded.
_MAX_DEPTH = 200


class Place(NamedTuple):
    """Where a line is in the file. `number` counts blank lines too, as an editor does."""

    number: int
    offset: int
    size: int


class BadLineError(KvrelayError):
    """A line that cannot be sent."""

    def __init__(self, code: str, message: str, custom_id: str | None = None) -> None:
        super().__init__(message)
        self.code, self.custom_id = code, custom_id


@dataclass(frozen=True)
class Request:
    custom_id: str
    url: str
    body: Json

    @cached_property
    def id(self) -> str:
        """A hash of what the line says, whatever its spacing and its place in the file."""
        # Only the top level is sorted: the order of a schema's properties changes the answer.
        return hash_of(json.dumps([self.custom_id, self.url, sorted(self.body.items())]))


def hash_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class InputFile:
    """The input, which is read once in order and then again line by line."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        self._opened_as = os.fstat(file.fileno())
        self.size = self._opened_as.st_size

    def __iter__(self) -> Iterator[tuple[Place, Request | BadLineError]]:
        return ((place, _parsed(raw)) for place, raw in raw_lines(self._file))

    def request_at(self, place: Place, id: str) -> Request:
        request = _parsed(os.pread(self._file.fileno(), place.size, place.offset))
        if not (isinstance(request, Request) and request.id == id):
            raise self._changed()
        return request

    def check_unchanged(self) -> None:
        """An editor saves to a new file, which only the path leads to."""
        then, now = self._opened_as, self.path.stat()
        if (then.st_size, then.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise self._changed()

    def _changed(self) -> KvrelayError:
        return KvrelayError(f"{self.path} changed while the batch ran")


def raw_lines(file: BinaryIO) -> Iterator[tuple[Place, bytes]]:
    """The lines that are not blank. Of one that is too long, only enough is kept to show that."""
    number = offset = 0
    while raw := file.readline(MAX_LINE_BYTES + 1):
        number, size, rest = number + 1, len(raw), raw
        while size > MAX_LINE_BYTES and rest and not rest.endswith(b"\n"):
            size += len(rest := file.readline(limits.MIB))
        if raw.removeprefix(codecs.BOM_UTF8).strip() or size > MAX_LINE_BYTES:
            yield Place(number, offset, size), raw
        offset += size


def _parsed(raw: bytes) -> Request | BadLineError:
    try:
        return _request(fields_of(raw))
    except BadLineError as error:
        return error.with_traceback(None)


def fields_of(raw: bytes, as_object: Callable[[Any], Json] | None = None) -> Json:
    if len(raw) > MAX_LINE_BYTES:
        raise BadLineError("line_too_long", f"the line is over the limit of {MAX_LINE_BYTES} bytes")
    try:
        # Files that were joined by `cat` have a byte order mark on later lines too.
        text = raw.decode("utf-8-sig").rstrip()
        fields = json.loads(text, object_pairs_hook=as_object)
    except KvrelayError:  # from `as_object`
        raise
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        message = f"the line is not UTF-8 text (byte 0x{byte:02x}); save the file as UTF-8"
        raise BadLineError("invalid_utf8", message) from None
    except json.JSONDecodeError as error:
        message = f"the line is not JSON: {error.msg} (column {error.colno})"
        raise BadLineError("invalid_json", message) from None
    except (ValueError, RecursionError):
        message = "the line is nested too deeply, or has a number with too many digits"
        raise BadLineError("invalid_json", message) from None
    if not isinstance(fields, dict):
        raise BadLineError("invalid_json", f"the line must be a JSON object, not {shorten(text)}")
    return fields


def _request(fields: Json) -> Request:
    custom_id, method, url, body = map(fields.get, _FIELDS)
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_CUSTOM_ID_CHARACTERS):
        wanted = f"a string of 1 to {MAX_CUSTOM_ID_CHARACTERS} characters"
        raise _bad_field("custom_id", wanted, custom_id)
    if unknown := [name for name in fields if name not in _FIELDS]:
        message = f"unknown field {shorten(unknown[0])}; a line has {', '.join(_FIELDS)}"
        raise BadLineError("unknown_field", message, custom_id)
    if method not in (None, "POST", "post"):
        raise _bad_field("method", "POST", method, custom_id)
    if url not in URLS:
        raise _bad_field("url", f"one of {', '.join(URLS)}", url, custom_id)
    if not isinstance(body, dict):
        raise _bad_field("body", "a JSON object", body, custom_id)
    if body.get("stream"):
        raise BadLineError("invalid_body", "a batch cannot stream; leave out stream", custom_id)
    if is_deeper(body, _MAX_DEPTH):
        message = f"the body is nested more than {_MAX_DEPTH} deep"
        raise BadLineError("invalid_body", message, custom_id)
    return Request(custom_id, url, body)


def _bad_field(name: str, wanted: str, given: object, custom_id: str | None = None) -> BadLineError:
    kinds: dict[type, str] = {dict: "an object", list: "an array"}
    found = "missing" if given is None else kinds.get(type(given)) or shorten(given)
    return BadLineError(f"invalid_{name}", f"{name} must be {wanted}, but is {found}", custom_id)
