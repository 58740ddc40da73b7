"""Reads the texts to embed from files and standard input, one at a time."""

import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kvrelay.cli.options.generation import standard_input
from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten

STANDARD_INPUT = "-"

# No request could hold more, and a file with no line break must not fill the memory.
_MAX_CHARACTERS = limits.MAX_ENCODED_CHARACTERS
# A byte that is not UTF-8, as surrogateescape gives it, or one of the zeros that UTF-16 is full of.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Record:
    """A text and where it began. `kept` goes into the output, and `size` is its line's bytes."""

    source: str
    line: int
    text: str
    kept: dict[str, Any]
    size: int


def name_of(source: str, line: int | None = None) -> str:
    """How an error names a file, or a line of it."""
    name = "standard input" if source == STANDARD_INPUT else source
    return name if line is None else f"{name}, line {line}"


def check_sources(sources: Sequence[str], output: os.stat_result) -> int | None:
    """Refuse a missing file before any work is done. Returns their bytes, unless one is a pipe."""
    files = []
    for source in sources:
        with _reading(source) as path:
            file = os.stat(path)  # noqa: PTH116 (it may be a descriptor)
        if stat.S_ISREG(file.st_mode):
            if os.path.samestat(file, output):
                raise InvalidRequestError(f"{name_of(source)} is both an input and the output")
            files.append(file)
    return sum(file.st_size for file in files) if len(files) == len(sources) else None


def read_records(sources: Sequence[str], *, jsonl: bool, whole_files: bool) -> Iterator[Record]:
    """Blank lines are skipped but counted, so that a line's number is the one an editor shows."""
    for source in sources:
        is_jsonl = jsonl or (source.lower().endswith((".jsonl", ".ndjson")) and not whole_files)
        for line, raw in enumerate(_read(source, whole_files), 1):
            _check_text(raw, source, line)
            # Files that were joined by `cat` have a byte order mark on later lines too.
            text = raw.removeprefix("\ufeff").removesuffix("\n")
            if text.strip():
                text, kept = _parse(text, name_of(source, line)) if is_jsonl else (text, {})
                yield Record(source, line, text, kept, len(raw.encode()))


@contextmanager
def _reading(source: str) -> Iterator[str | int]:
    """The source's path or descriptor, for a block whose errors name it."""
    try:
        yield standard_input().fileno() if source == STANDARD_INPUT else source
    except OSError as error:
        raise InvalidRequestError(f"cannot read {name_of(source)}: {error.strerror}") from error


def _read(source: str, whole: bool) -> Iterator[str]:
    # A strict decoder reads ahead, and would fail before the good lines that precede a bad one.
    with (
        _reading(source) as path,
        open(path, encoding="utf-8", errors="surrogateescape", closefd=path == source) as file,
    ):
        read = file.read if whole else file.readline
        while text := read(_MAX_CHARACTERS + 1):
            yield text


def _check_text(text: str, source: str, line: int) -> None:
    if found := _NOT_TEXT.search(text):
        place = name_of(source, line + text.count("\n", 0, found.start()))
        byte = found[0].encode(errors="surrogateescape").hex()
        raise InvalidRequestError(f"{place} is not UTF-8 text (byte 0x{byte}); save it as UTF-8")
    if len(text) > _MAX_CHARACTERS:
        raise InvalidRequestError(f"{name_of(source, line)} has over {_MAX_CHARACTERS} characters")


def _parse(text: str, place: str) -> tuple[str, dict[str, Any]]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)  # the whole message would count lines from this one
        raise InvalidRequestError(f"{place} is not JSON: {cause}") from error
    if not (isinstance(fields, dict) and isinstance(fields.get("text"), str)):
        raise InvalidRequestError(
            f'{place} must be a JSON object with a string in "text", not {shorten(text)}'
        )
    return fields["text"], {"id": fields["id"]} if "id" in fields else {}
