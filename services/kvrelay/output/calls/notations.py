"""Turns one call's arguments into JSON, from each notation that models write them in."""

import json
import re

from kvrelay.output.calls.source import Parsing, Source, escaped
from kvrelay.prompt.tools.bare_values import WORDS, Kinds, is_text
from kvrelay.prompt.tools.formats import FUNCTION_END, PARAMETER, PARAMETER_END

_OUTSIDE_STRINGS = re.compile(rb'[^"{}\[\]]+|.', re.DOTALL)
_INSIDE_A_STRING = re.compile(rb'[^"\\]+|\\.|"', re.DOTALL)
_PUNCTUATION = re.compile(rb" ?([,\]}])")
_NEXT_BYTE = re.compile(rb" ?(?=[^ ])")
_WORD = re.compile(rb"[-+.\w]*(?=[^-+.\w])")
_DEPTHS = {b"{": 1, b"[": 1, b"}": -1, b"]": -1}
_END = PARAMETER_END.encode()


def read_json(source: Source) -> Parsing[None]:
    """An object or an array, as it stands."""
    depth, in_string = 0, False
    while True:
        piece = yield from source.match(_INSIDE_A_STRING if in_string else _OUTSIDE_STRINGS)
        source.json += piece
        if piece == b'"':
            in_string = not in_string
        elif not in_string and piece in _DEPTHS and not (depth := depth + _DEPTHS[piece]):
            return


def read_quoted(source: Source, quote: bytes) -> Parsing[None]:
    """A list of the open brackets takes the place of recursion, which a model could overflow."""
    brackets: list[bytes] = []
    while True:
        yield from source.match(_NEXT_BYTE)
        opening = yield from source.skip(quote, b"{", b"[")
        if opening == quote:
            yield from source.string_until(quote)
        elif opening:
            brackets.append(opening)
            source.json += opening
            yield from source.match(_NEXT_BYTE)
        else:
            word = yield from source.match(_WORD)
            source.json += word
        if opening not in (b"{", b"[") or source.unread.startswith((b"}", b"]")):
            while (mark := (yield from source.match(_PUNCTUATION)).strip()) != b",":
                source.json += mark
                if len(brackets := brackets[:-1]) == 0:
                    return
            source.json += b", "
        if brackets[-1:] == [b"{"]:
            yield from _read_key(source, quote)


def _read_key(source: Source, quote: bytes) -> Parsing[None]:
    yield from source.match(_NEXT_BYTE)
    if (yield from source.skip(quote)):
        key = yield from source.until(quote + b":")
    else:
        key = yield from source.until(b":")
    source.json += b'"%s": ' % escaped(key)


def read_xml(source: Source, kinds: Kinds) -> Parsing[None]:
    source.json += b"{"
    comma = b""
    while (yield from source.skip(PARAMETER.encode())):
        name = yield from source.until(b">\n")
        source.json += b'%s"%s": ' % (comma, escaped(name))
        comma = b", "
        unnamed = kinds.get(None, frozenset())
        yield from _read_bare(source, kinds.get(name.decode(errors="replace"), unnamed))
        yield from source.skip(b"\n")
    yield from source.until(FUNCTION_END.encode())
    source.json += b"}"


def _read_bare(source: Source, kinds: frozenset[str]) -> Parsing[None]:
    """One element's value, and its end."""
    if kinds - {"string"}:
        word = yield from source.match(_WORD)
        if not word and not is_text(source.unread[:1].decode(errors="replace"), kinds):
            yield from read_json(source)
            yield from source.until(_END)
            return
        if not is_text(text := word.decode(), kinds) and (yield from source.skip(b"\n" + _END)):
            source.json += json.dumps(WORDS[text]).encode() if text in WORDS else word
            return
        source.unread = word + source.unread
    yield from source.string_until(_END, padding=b"\n")
