"""How each family of models writes tool calls. The grammar and the parser both follow `FORMATS`."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.request import Tool
from kvrelay.grammar.channels import HARMONY, ChannelFormat

# In the xml notation, the first two enclose each argument, and the third ends the arguments.
PARAMETER, PARAMETER_END, FUNCTION_END = "<parameter=", "</parameter>", "</function>"

# Templates print any name as it is, an identifier or not. The parser reads one up to its "=".
_BARE_NAME = re.compile(r"""[^\s'"=),][^=]*""")


class Opening(NamedTuple):
    """How calls begin: free text ends at `marker`, and `rest` leads from it to the tool's name."""

    marker: str
    rest: str = ""

    @property
    def is_bare(self) -> bool:
        """Whether the marker is plain JSON, and so counts only at the start of an answer."""
        return self.marker.startswith("{")


@dataclass(frozen=True)
class CallFormat:
    """The fixed text around an answer's tool calls. Two calls are written as:

       opening NAME before_arguments ARGUMENTS after_arguments
       between NAME before_arguments ARGUMENTS after_arguments closing

    A chat template is a candidate for the format if its source has all of the `signs`. Templates
    write the first of the `openings`. If `between` is None, the model makes one call at a time.

    Arguments are in one of four notations: "json"; "quoted", which is JSON with bare keys and with
    unescaped strings between two `quote` marks; "xml", with an element for each argument; or
    "pythonic", Python's keyword arguments.
    """

    name: str
    signs: tuple[str, ...]
    openings: tuple[Opening, ...]
    before_arguments: str = ""
    after_arguments: str = ""
    between: str | None = None
    closing: str = ""
    notation: Literal["json", "quoted", "xml", "pythonic"] = "json"
    quote: str = ""
    # Templates print a call's id, so a model may too. The parser skips it: kvrelay assigns the ids.
    id_after_name: str = ""
    id_after_arguments: str = ""  # and then a double quote
    short_ids: bool = False  # the template takes only ids of nine letters and digits
    tools_in_system: bool = False  # it reads them from a field of the system message
    known_by_gap: bool = False  # only its `between` tells it from a later format
    channels: ChannelFormat | None = None  # a call is a message of theirs, and opens as its header
    after_name: tuple[str, ...] = ()  # one of these may come before `before_arguments`

    @property
    def markup(self) -> tuple[str, ...]:
        """All of the format's fixed text."""
        rest = (self.before_arguments, self.after_arguments, self.between or "", self.closing)
        optional = (self.id_after_name, *self.after_name)
        return (*map("".join, self.openings), *rest, self.quote, *optional)

    @property
    def gaps(self) -> tuple[str, ...]:
        """The line breaks that are accepted at the start of `between`, where templates differ."""
        return ("", "\n", "\n\n") if (self.between or "").startswith("\n") else ("",)

    @property
    def can_write(self) -> bool:
        return self.notation in ("json", "pythonic") and not self.channels

    def name_endings(self, tools: Sequence[Tool]) -> list[str]:
        """Those of `after_name` that cannot be taken for a part of a tool's name, longest first."""
        distinct = (it for it in self.after_name if not any(t.name.endswith(it) for t in tools))
        return sorted(distinct, key=len, reverse=True)

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        """Write (name, arguments) pairs, for a template that prints no calls. Needs `can_write`."""
        write_arguments = _python_keywords if self.notation == "pythonic" else _json
        written = (
            f"{_json(name)[1:-1]}{self.before_arguments}{write_arguments(it)}{self.after_arguments}"
            for name, it in calls
        )
        return "".join(self.openings[0]) + (self.between or "").join(written) + self.closing


def _each_marked(name: str, signs: tuple[str, ...], opening: Opening, **rest: Any) -> CallFormat:
    """Make a format that repeats its opening for each call, on a new line if one follows it."""
    between = "\n" * opening.rest.startswith("\n") + "".join(opening)
    return CallFormat(name, signs, (opening,), between=between, **rest)


def _json_list(name: str, sign: str, marker: str, end: str = "", **rest: Any) -> CallFormat:
    opening = Opening(marker, '[{"name": "')
    return CallFormat(
        name, (sign,), (opening,), '", "arguments": ', "}", ', {"name": "', "]" + end, **rest
    )


def _quoted(name: str, marker: str, end: str, quote: str) -> CallFormat:
    opening = Opening(marker, "call:")
    return _each_marked(
        name, (marker, quote), opening, after_arguments=end, notation="quoted", quote=quote
    )


_HERMES = _each_marked(
    "hermes",
    ("<tool_call>",),
    Opening("<tool_call>", '\n{"name": "'),
    before_arguments='", "arguments": ',
    after_arguments="}\n</tool_call>",
)
_QWEN_XML = _each_marked(
    "qwen-xml",
    ("<tool_call>", PARAMETER),
    Opening("<tool_call>", "\n<function="),
    before_arguments=">\n",
    after_arguments="\n</tool_call>",
    notation="xml",
)
_GRANITE3 = _json_list("granite3", "<|tool_call|>", "<|tool_call|>")
# For a template with no tools or an unknown format. Its markers are never special tokens.
PLAIN = replace(_HERMES, name="plain", signs=())
# The recipient comes before or after the channel, and the content type is optional. gpt-oss was
# taught to call its built-in tools on the analysis channel, and at times calls functions there too.
_CALL_CHANNELS = ("", "<|channel|>commentary", "<|channel|>analysis")
_CONTENT_TYPES = ("", " json", " <|constrain|>json", "<|constrain|>json")
_HARMONY = CallFormat(
    "harmony",
    (HARMONY.thought, HARMONY.answers[0], "<|call|>"),
    # One token can hold both the dot and the start of the name, so a marker ends well before them.
    tuple(Opening(f"{channel} to", "=functions.") for channel in _CALL_CHANNELS),
    before_arguments="<|message|>",
    channels=HARMONY,
    after_name=tuple(channel + kind for channel in _CALL_CHANNELS for kind in _CONTENT_TYPES)[1:],
)

# In the order in which they are tried.
FORMATS = (
    _HARMONY,
    replace(_QWEN_XML, name="lfm3", between=f"\n{_QWEN_XML.between}", known_by_gap=True),
    _QWEN_XML,
    _HERMES,
    CallFormat(
        "llama3",
        ("ipython", '"parameters": '),
        (
            Opening('{"name":', ' "'),
            Opening('{"type": "function",', ' "name": "'),
            Opening("<|python_tag|>", '{"name": "'),
        ),
        '", "parameters": ',
        "}",
    ),
    _each_marked(
        "mistral",
        ("[TOOL_CALLS]", "[ARGS]"),
        Opening("[TOOL_CALLS]"),
        before_arguments="[ARGS]",
        id_after_name="[CALL_ID]",
        short_ids=True,
    ),
    _json_list(
        "mistral-list",
        "[TOOL_CALLS]",
        "[TOOL_CALLS]",
        id_after_arguments=', "id": "',
        short_ids=True,
    ),
    _json_list("phi", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>", tools_in_system=True),
    # Its template asks for the special token, but Granite 3.1 spells out this other tag instead.
    replace(_GRANITE3, openings=(*_GRANITE3.openings, Opening("<tool_call>", '[{"name": "'))),
    _quoted("gemma4", "<|tool_call>", "<tool_call|>", '<|"|>'),
    CallFormat(
        "lfm2",
        ("<|im_start|>", "List of tools: "),  # a template that prints no calls names no marker
        (Opening("<|tool_call_start|>", "["),),
        before_arguments="(",
        after_arguments=")",
        between=", ",
        closing="]<|tool_call_end|>",
        notation="pythonic",
    ),
    PLAIN,
)


def format_named(name: str) -> CallFormat:
    for each in FORMATS:
        if each.name == name:
            return each
    raise InvalidRequestError(f"this release has no format of tool calls named {shorten(name)}")


@contextmanager
def errors_name_tool(tool: Tool) -> Iterator[None]:
    """Add the tool's name to any InvalidRequestError that is raised inside the block."""
    try:
        yield
    except InvalidRequestError as error:
        name = shorten(tool.name, limits.MAX_TOOL_NAME_CHARACTERS + 2)
        raise InvalidRequestError(f"the tool {name}: {error}") from None


def is_bare(name: str) -> bool:
    """Whether an argument's name needs no quotes in the pythonic notation."""
    return _BARE_NAME.fullmatch(name) is not None


def _python_keywords(arguments: Mapping[str, Any]) -> str:
    """The text between a call's parentheses, such as `city="Oslo", days=2`."""
    return ", ".join(
        f"{name if is_bare(name) else _python_value(name)}={_python_value(value)}"
        for name, value in arguments.items()
    )


def _python_value(value: Any) -> str:
    """Like `repr`, but with LFM2's double quotes, and with hidden text left unescaped."""
    if isinstance(value, dict):
        pairs = (f"{_python_value(key)}: {_python_value(it)}" for key, it in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_python_value, value)) + "]"
    return str(value) if value is None or isinstance(value, bool) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
