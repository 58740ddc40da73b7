"""Parses tool calls as they stream, and converts their arguments to JSON.

There is one parser for each notation of `CallFormat`: JSON, Gemma's quoted JSON, Python's keyword
arguments and Qwen's XML. Each is a generator that yields when it needs more bytes. A grammar has
already constrained the text, so the parsers do not check its syntax.
"""

import codecs
import json
import re
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn, TypeVar

from kvrelay.core.job import ToolCallSpec
from kvrelay.core.request import ToolCall
from kvrelay.grammar.tool_calls.bare_values import BareValue, Signature, bare_key, in_json
from kvrelay.grammar.tool_calls.formats import FUNCTION_END, PARAMETER, PARAMETER_END, format_named
from kvrelay.output.events import ToolCallDelta
from kvrelay.tokenizer.serialized import Specials, overlap, serialize_text

T = TypeVar("T")
Parsing = Generator[None, None, T]

_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_ESCAPES = {b'"': b'\\"', b"\\": b"\\\\", b"\n": b"\\n", b"\r": b"\\r", b"\t": b"\\t"}

_OUTSIDE_STRINGS = re.compile(rb'[^"{}\[\]]+|.', re.DOTALL)
_INSIDE_A_STRING = re.compile(rb'[^"\\]+|\\.|"', re.DOTALL)
_PUNCTUATION = re.compile(rb" ?([,\]}])")
_NEXT_BYTE = re.compile(rb" ?(?=[^ ])")
_WORD = re.compile(rb"[-+.\w]*(?=[^-+.\w])")
_DEPTHS = {b"{": 1, b"[": 1, b"}": -1, b"]": -1}

_QUOTES = (b"'", b'"')
# A word is whole only once something else has come after it.
_OUTSIDE_PYTHON_STRINGS = re.compile(rb"[-+.\w]+(?=[^-+.\w])|[^-+.\w]")
_HEX = b"[0-9a-fA-F]"
# A backslash stands alone before an x, u or U that no digit follows.
_INSIDE_A_PYTHON_STRING = re.compile(
    rb"""[^'"\\]+|['"]|\\(x%b{2}|u%b{4}|U%b{8}|[^xuU]|(?=[xuU](?!%b).))""" % ((_HEX,) * 4),
    re.DOTALL,
)
_BEFORE_A_KEY = re.compile(rb",? ?(?=[^, ])")
# JSON has these too, with the same meaning.
_SHARED_ESCAPES = b"bfnrtu"
_PYTHON_ESCAPES = {b"a": b"\a", b"v": b"\v", b"'": b"'", b'"': b'"', b"\\": b"\\"}

_XML_END = PARAMETER_END.encode()


@dataclass
class _Buffer:
    """A parser's input and output: the `unread` bytes, and the `json` written so far."""

    unread: bytes = b""
    json: bytes = b""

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
        """Consume and return whichever of the options comes next, or None if none does."""
        while self.unread not in options and any(it.startswith(self.unread) for it in options):
            yield
        found = next((option for option in options if self.unread.startswith(option)), None)
        return found and self.take(len(found))

    def until(self, end: bytes) -> Parsing[bytes]:
        """Consume up to and including `end`, and return what came before it."""
        while (at := self.unread.find(end)) < 0:
            yield
        return self.take(at + len(end))[:at]

    def string_until(self, end: bytes, padding: bytes = b"") -> Parsing[None]:
        """Stream the bytes before `end` out as a JSON string, less any trailing `padding`."""
        self.json += b'"'
        while (at := self.unread.find(end)) < 0:
            kept = max(overlap(self.unread, end), overlap(self.unread, padding + end))
            self.json += _json_escaped(self.take(len(self.unread) - kept))
            yield
        self.json += _json_escaped(self.take(at + len(end))[:at].removesuffix(padding)) + b'"'


def _json_escaped(text: bytes) -> bytes:
    return _NEEDS_ESCAPE.sub(lambda it: _ESCAPES.get(it[0], b"\\u%04x" % ord(it[0])), text)


class CallParser:
    """Parses an answer's tool calls, from their opening marker on.

    The deltas add up to the same calls however the bytes are split. `name_call` gives the id for a
    call's index.
    """

    def __init__(
        self,
        calls: ToolCallSpec,
        specials: Specials,
        signatures: Mapping[str, Signature],
        name_call: Callable[[int], str],
    ) -> None:
        self._format = format_named(calls.format)
        self._serialize = partial(serialize_text, specials=specials)
        self._name_endings = tuple(map(self._serialize, self._format.name_endings(calls.tools)))
        self._signatures = signatures
        self._name_call = name_call
        self._buffer = _Buffer()
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._calls: list[ToolCall] = []
        self._deltas: list[ToolCallDelta] = []
        self._in_arguments = False
        self._parsing = self._parse()

    def push(self, data: bytes) -> list[ToolCallDelta]:
        self._buffer.unread += data
        next(self._parsing, None)
        self._send_arguments()
        deltas, self._deltas = self._deltas, []
        return deltas

    def whole_calls(self, ended: bool) -> tuple[ToolCall, ...]:
        """The complete calls. The last one counts only if the model itself `ended` the answer."""
        return tuple(self._calls if ended and not self._in_arguments else self._calls[:-1])

    def _parse(self) -> Parsing[None]:
        format, buffer = self._format, self._buffer
        leads = [self._serialize("".join(opening)) for opening in format.openings]
        while (yield from buffer.skip(*leads)):
            name = yield from buffer.until(self._serialize(format.before_arguments or "{"))
            if not format.before_arguments:
                buffer.unread = b"{" + buffer.unread
            if format.id_after_name:
                name = name.partition(self._serialize(format.id_after_name))[0]
            ending = next((it for it in self._name_endings if name.endswith(it)), b"")
            self._begin(name.removesuffix(ending).decode(errors="replace"))
            yield from self._read_arguments()
            self._send_arguments()
            self._in_arguments = False
            if (lead := format.id_after_arguments.encode()) and (yield from buffer.skip(lead)):
                yield from buffer.until(b'"')
            if format.between is None:
                return
            between = format.between.lstrip("\n")
            leads = [self._serialize(format.after_arguments + gap + between) for gap in format.gaps]

    def _read_arguments(self) -> Parsing[None]:
        if self._format.notation == "xml":
            return _read_xml(self._buffer, self._signatures.get(self._calls[-1].name, ()))
        if self._format.notation == "quoted":
            return _read_quoted(self._buffer, self._serialize(self._format.quote))
        if self._format.notation == "pythonic":
            return _read_pythonic(self._buffer)
        return _read_json(self._buffer)

    def _begin(self, name: str) -> None:
        index = len(self._calls)
        self._calls.append(ToolCall(self._name_call(index), name, ""))
        self._deltas.append(ToolCallDelta(index, self._calls[index].id, name))
        self._in_arguments = True

    def _send_arguments(self) -> None:
        text, self._buffer.json = self._characters.decode(self._buffer.json), b""
        if not text:
            return
        call, index = self._calls[-1], len(self._calls) - 1
        self._calls[index] = replace(call, arguments=call.arguments + text)
        begun = self._deltas and self._deltas[-1].call_index == index
        delta = self._deltas.pop() if begun else ToolCallDelta(index)
        self._deltas.append(delta._replace(arguments=delta.arguments + text))


def _read_json(buffer: _Buffer) -> Parsing[None]:
    """Copy one JSON object or array unchanged."""
    depth, in_string = 0, False
    while True:
        piece = yield from buffer.match(_INSIDE_A_STRING if in_string else _OUTSIDE_STRINGS)
        buffer.json += piece
        if piece == b'"':
            in_string = not in_string
        elif not in_string and piece in _DEPTHS and not (depth := depth + _DEPTHS[piece]):
            return


def _read_quoted(buffer: _Buffer, quote: bytes) -> Parsing[None]:
    """Convert Gemma's notation, such as `{city:<|"|>Oslo<|"|>,days:2}`.

    It keeps a stack of open brackets, since a model could nest deeply enough to overflow recursion.
    """
    brackets: list[bytes] = []
    while True:
        yield from buffer.match(_NEXT_BYTE)
        opening = yield from buffer.skip(quote, b"{", b"[")
        if opening == quote:
            yield from buffer.string_until(quote)
        elif opening:
            brackets.append(opening)
            buffer.json += opening
            yield from buffer.match(_NEXT_BYTE)
        else:
            word = yield from buffer.match(_WORD)
            buffer.json += in_json(word.decode()).encode()
        if opening not in (b"{", b"[") or buffer.unread.startswith((b"}", b"]")):
            while (mark := (yield from buffer.match(_PUNCTUATION)).strip()) != b",":
                buffer.json += mark
                if len(brackets := brackets[:-1]) == 0:
                    return
            buffer.json += b", "
        if brackets[-1:] == [b"{"]:
            yield from _read_quoted_key(buffer, quote)


def _read_quoted_key(buffer: _Buffer, quote: bytes) -> Parsing[None]:
    yield from buffer.match(_NEXT_BYTE)
    if (yield from buffer.skip(quote)):
        key = yield from buffer.until(quote + b":")
    else:
        key = (yield from buffer.match(bare_key(quote)))[:-1]
    buffer.json += b'"%s": ' % _json_escaped(key)


def _read_pythonic(buffer: _Buffer) -> Parsing[None]:
    """Convert keyword arguments, such as `city="Oslo", days=2`, up to the closing parenthesis."""
    buffer.json += b"{"
    while True:
        comma = yield from buffer.match(_BEFORE_A_KEY)
        if buffer.unread.startswith(b")"):
            buffer.json += b"}"
            return
        buffer.json += b", " if comma else b""
        yield from _read_keyword(buffer)
        buffer.json += b": "
        if (yield from buffer.skip(b"'")):
            yield from _read_python_string(buffer, b"'", before=b",)")
        else:
            yield from _read_literal(buffer)


def _read_keyword(buffer: _Buffer) -> Parsing[None]:
    if quote := (yield from buffer.skip(*_QUOTES)):
        yield from _read_python_string(buffer, quote)
        yield from buffer.skip(b"=")
    else:
        name = yield from buffer.until(b"=")
        buffer.json += b'"%s"' % _json_escaped(name)


def _read_literal(buffer: _Buffer) -> Parsing[None]:
    """Convert one Python or JSON value. They differ only in strings, True, False and None."""
    depth = 0
    while True:
        piece = yield from buffer.match(_OUTSIDE_PYTHON_STRINGS)
        if piece in _QUOTES:
            yield from _read_python_string(buffer, piece)
        else:
            buffer.json += in_json(piece.decode(errors="replace")).encode()
        if not (depth := depth + _DEPTHS.get(piece, 0)):
            return


def _read_python_string(buffer: _Buffer, quote: bytes, before: bytes = b"") -> Parsing[None]:
    """With `before`, a quote ends the string only if one of those bytes comes next."""
    buffer.json += b'"'
    while True:
        piece = yield from buffer.match(_INSIDE_A_PYTHON_STRING)
        if piece == quote and (not before or (yield from buffer.peek(1)) in before):
            break
        buffer.json += _escape_in_json(piece, quote) if piece[:1] == b"\\" else _json_escaped(piece)
    buffer.json += b'"'


def _escape_in_json(escape: bytes, quote: bytes) -> bytes:
    if not (letter := escape[1:2]):
        return _json_escaped(escape)
    # Between double quotes the string may be JSON's, where "\/" is a slash.
    if letter in _SHARED_ESCAPES or (letter, quote) == (b"/", b'"'):
        return escape
    if letter in b"xU":
        return _json_escaped(chr(int(escape[2:], 16)).encode())
    return _json_escaped(_PYTHON_ESCAPES.get(letter, escape))


def _read_xml(buffer: _Buffer, signature: Signature) -> Parsing[None]:
    """Convert Qwen's `<parameter=NAME>` elements.

    Values have no quotes, so the tool's `signature` gives their types. Where its schema has several
    branches, each argument that is read rules out those that it does not fit.
    """
    buffer.json += b"{"
    comma, branches = b"", list(signature)
    while (yield from buffer.skip(PARAMETER.encode())):
        key = yield from buffer.until(b">\n")
        buffer.json += b'%s"%s": ' % (comma, _json_escaped(key))
        comma, name = b", ", key.decode(errors="replace")
        options = [(it, it.get(name, it.get(None, ()))) for it in branches]
        values = [value for _, some in options for value in some]
        if len(branches) > 1 and any(value.texts for value in values):  # it may pick the branch
            text = yield from _whole_text(buffer)
            options = [(it, tuple(v for v in some if _can_be(v, text))) for it, some in options]
        branches = [branch for branch, some in options if some]
        yield from _read_xml_value(buffer, values)
        yield from buffer.skip(b"\n")
    yield from buffer.until(FUNCTION_END.encode())
    buffer.json += b"}"


def _read_xml_value(buffer: _Buffer, values: list[BareValue]) -> Parsing[None]:
    """Convert one element's value, and consume its closing tag."""
    start = (yield from buffer.peek(2)).decode(errors="replace")
    is_text = any(value.is_text for value in values)
    if all(value.is_untyped for value in values) and start[0] in "[{":
        if literal := _as_literal((yield from _whole_text(buffer))):
            buffer.json += literal
            yield from buffer.until(_XML_END)
            return
    elif any(start in value.starts for value in values) or (not is_text and start[0] in "[{"):
        yield from _read_literal(buffer)
        yield from buffer.until(_XML_END)
        return
    elif any(value.words or value.numbers for value in values):
        word = yield from buffer.match(_WORD)
        is_other = not is_text or any(value.reads(word.decode()) for value in values)
        if is_other and (yield from buffer.skip(b"\n" + _XML_END, _XML_END)):
            buffer.json += in_json(word.decode()).encode()
            return
        buffer.unread = word + buffer.unread
    yield from buffer.string_until(_XML_END, padding=b"\n")


def _whole_text(buffer: _Buffer) -> Parsing[str]:
    """Wait for the element's closing tag, and return its text without consuming it."""
    while _XML_END not in buffer.unread:
        yield
    return buffer.unread.partition(_XML_END)[0].removesuffix(b"\n").decode(errors="replace")


def _can_be(value: BareValue, text: str) -> bool:
    is_string = value.texts is None or text in value.texts
    return is_string or text[:2] in value.starts or value.reads(text) is not None


def _as_literal(text: str) -> bytes | None:
    """The JSON of `text` if it is exactly one JSON or Python array or object, or else None."""
    buffer = _Buffer(text.encode())
    with suppress(ValueError, OverflowError, RecursionError):
        is_cut = any(True for _ in _read_literal(buffer))
        value = json.loads(buffer.json, parse_constant=_not_json)
        json.dumps(value, ensure_ascii=False).encode()  # raises on a lone surrogate
        return None if is_cut or buffer.unread.strip() else buffer.json
    return None


def _not_json(word: str) -> NoReturn:
    raise ValueError(word)
