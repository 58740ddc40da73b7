"""Reads the files that a user names, and standard input, never past the size that is allowed."""

import sys
from pathlib import Path
from typing import TextIO

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten

_MAX_UTF8_WIDTH = 4


def read_image(path: Path) -> bytes:
    """The bytes of an image file. The model's side detects the format."""
    return _read_file(path, "image", limits.MAX_IMAGE_BYTES)


def read_schema(value: str) -> str:
    """A JSON Schema, given as JSON text or as the name of a file."""
    if (text := _clean_argument(value)).lstrip().startswith("{"):
        return text
    limit = limits.MAX_CONSTRAINT_CHARACTERS * _MAX_UTF8_WIDTH
    return _clean_text(_read_file(Path(value), "schema", limit), f"schema {shorten(value, 200)}")


def read_prompt(argument: str) -> str:
    """The PROMPT argument, where `-` stands for all of standard input."""
    if argument != "-":
        return _clean_argument(argument)
    limit = limits.MAX_PROMPT_CHARACTERS * _MAX_UTF8_WIDTH
    data = standard_input().buffer.read(limit + 1)
    if len(data) > limit:
        raise InvalidRequestError(
            f"standard input is over the limit of {limits.MAX_PROMPT_CHARACTERS} characters"
        )
    return _clean_text(data, "standard input")


def standard_input() -> TextIO:
    """Python has no such stream when the process was started with it closed."""
    stream: TextIO | None = sys.stdin
    if stream is None:
        raise InvalidRequestError("standard input is closed")
    return stream


def _clean_argument(text: str) -> str:
    """A shell's "$(cat FILE)" keeps the file's BOM and CRLF, and half of its last line ending."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\r")


def _read_file(path: Path, kind: str, limit: int) -> bytes:
    name = f"{kind} {shorten(str(path), 200)}"
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {name}: {error.strerror}") from error
    except (RuntimeError, ValueError) as error:  # An unknown ~user, or a null byte.
        raise InvalidRequestError(f"cannot read {name}: {error}") from error
    if len(data) > limit:
        raise InvalidRequestError(f"{name} is over the limit of {limit} bytes")
    return data


def _clean_text(data: bytes, name: str) -> str:
    """Decode text as editors save it, so that a BOM or CRLF changes no token."""
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{name} is not UTF-8 text (byte {error.start})") from error
