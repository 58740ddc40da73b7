"""Writes the Lark grammar of all of an answer's tool calls, from their opening marker on.

A tool whose schema cannot be compiled gets a simpler one, unless it is strict. The gateway decides
this with `fit`, and the job carries the chosen schemas. So every worker compiles the same grammar,
and the gateway's parser agrees with it.
"""

import json
import re
from bisect import bisect
from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.job import ToolCallSpec
from kvrelay.core.request import Tool
from kvrelay.core.validation import parse_leniently, parse_schema
from kvrelay.grammar.schema.expansion import too_complex
from kvrelay.grammar.schema.ir import Members, Nodes, Rule, Shape, node, only
from kvrelay.grammar.schema.loosening import LooseExpander, Unenforced, repaired
from kvrelay.grammar.schema.probing import Probe
from kvrelay.grammar.schema.productions import Productions, literal
from kvrelay.grammar.schema.reading import read_schema
from kvrelay.grammar.tool_calls.arguments import ArgumentWriter
from kvrelay.grammar.tool_calls.bare_values import Signature
from kvrelay.grammar.tool_calls.formats import errors_name_tool, format_named
from kvrelay.grammar.tool_calls.notations import ANYTHING, BareScalars, scalars_for, write_arguments
from kvrelay.tokenizer.serialized import Specials, split_text

_STEPS = 800_000  # some three seconds
_SYMBOLS = 45_000  # of llguidance's 65,000, which leaves room for every tool's name
# A literal or a repetition takes one of llguidance's symbols, as each rule and leaf does.
_TAKES_A_SYMBOL = re.compile(r'"[^"\s]+"|\)[*{]')
_ID = "/[a-zA-Z0-9]{9}/"
_SAY_MORE = frozenset(
    {"additionalProperties", "patternProperties", "required", "minProperties"}
    | {"$ref", "allOf", "anyOf", "oneOf"}
)

# At each of these values of `fullness`, the remaining tools drop one level of SchemaDetail.
_FULL = (1, 1.15)


class ToolInfo(NamedTuple):
    unenforced: frozenset[str]  # the keywords of the rules that the tool must check itself
    signature: Signature  # only for the xml notation


class CallWriter:
    """Builds the grammar one tool at a time. Tools with the same schema share its rules."""

    def __init__(self, calls: ToolCallSpec, specials: Specials) -> None:
        self._parallel = calls.parallel
        self._format = format_named(calls.format)
        self._name_endings = self._format.name_endings(calls.tools)
        self._specials = specials
        self._grammar, self._probe = Productions(), Probe()
        self._calls: list[str] = []
        self._schemas: dict[tuple[str, bool], tuple[str, ToolInfo]] = {}
        self._writable: dict[str, bool] = {}
        self._steps = self._symbols = 0
        scalars = scalars_for(self._format, self._grammar, self._probe, specials)
        writer = ArgumentWriter(self._grammar, LooseExpander(self._probe, self._writes), scalars)
        anything = writer.value(())
        writer.finish()
        self._lines = self._grammar.lines(anything, ANYTHING)

    @property
    def fullness(self) -> float:
        """The used share of the budgets for steps and symbols. It is the same on any machine."""
        steps, symbols = self._steps + self._probe.work, self._symbols + self._grammar.leaves
        return max(steps / _STEPS, symbols / _SYMBOLS)

    def add(self, tool: Tool) -> ToolInfo:
        """Raises InvalidRequestError, and adds nothing, if the tool cannot be called as it is."""
        if (key := (tool.parameters, tool.strict)) not in self._schemas:
            head = f"arguments{len(self._schemas)}"
            self._schemas[key] = head, self._write(tool, head)
        head, written = self._schemas[key]
        self._calls.append(f"{self._grammar.leaf(literal(tool.name))} before {head}")
        return written

    def lark(self) -> str:
        format = self._format
        openings = " | ".join(self._markup("".join(opening)) for opening in format.openings)
        more = ""
        if self._parallel and format.between is not None:
            # Some templates end each call with a line break, which must not force another call.
            gap = f"({' | '.join(map(literal, format.gaps))})"
            between = self._markup(format.between.lstrip("\n"))
            more = f"({gap} {between} call)* {gap}"
        early_id = f"({self._markup(format.id_after_name)} {_ID})?" * bool(format.id_after_name)
        late_id = rf'({self._markup(format.id_after_arguments)} {_ID} "\"")?'
        late_id *= bool(format.id_after_arguments)
        ending = f"({' | '.join(map(self._markup, self._name_endings))})?" * bool(format.after_name)
        lines = {
            "start": f"({openings}) call {more} {self._markup(format.closing)}",
            "call": f"({' | '.join(self._calls)}) {late_id} {self._markup(format.after_arguments)}",
            "before": f"{early_id}{ending} {self._markup(format.before_arguments)}".strip() or '""',
            "quote": self._markup(format.quote) or '""',
        }
        return self._grammar.text(lines | self._lines)

    def _write(self, tool: Tool, head: str) -> ToolInfo:
        text = tool.parameters or '{"properties": {}}'
        schema = parse_schema(text) if tool.strict else parse_leniently(text)
        grammar, loose = Productions(self._grammar), LooseExpander(self._probe, self._writes)
        scalars = scalars_for(self._format, grammar, self._probe, self._specials)
        try:
            root = _root(schema, tool, loose)
            arguments, signature = write_arguments(self._format, scalars, loose, root)
            if tool.strict and loose.unenforced:
                raise _refusal(schema, loose.unenforced[0])
            grammar.require_no_refusal()
            lines = grammar.lines(arguments, head)
        except RecursionError:
            raise too_complex() from None
        finally:
            self._steps += loose.work + grammar.work
        self._lines |= lines
        self._symbols += len(lines) + len(_TAKES_A_SYMBOL.findall(" ".join(lines.values())))
        return ToolInfo(frozenset(it.keyword for it in loose.unenforced), signature)

    def _writes(self, shape: Shape) -> bool:
        """Whether the notation can write exactly this shape's values.

        The trial uses no special tokens, so that the gateway and the workers get the same answer.
        """
        if (key := repr(shape)) not in self._writable:
            trials = [scalars_for(self._format, Productions(), self._probe, {})]
            trials += [BareScalars(Productions(), self._probe)] * (self._format.notation == "xml")
            self._writable[key] = all(scalars.writes_all(shape) for scalars in trials)
        return self._writable[key]

    def _markup(self, text: str) -> str:
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else self._grammar.leaf(literal(piece))
            for piece in split_text(text, self._specials)
        )


def _root(schema: dict[str, Any], tool: Tool, loose: LooseExpander) -> Nodes:
    rules = [only("object")]
    # `"properties": {}` is the usual way to say that a tool takes no arguments. In a nested schema
    # it means any object.
    said = (keyword for keyword, value in schema.items() if value not in ([], None))
    if schema.get("properties") == {} and _SAY_MORE.isdisjoint(said):
        rules.append(Rule("members", Members({}, {}, node(only())), "object"))
    repair = (lambda it: it) if tool.strict else repaired
    return node(*rules), read_schema(schema, repair, loose.satisfiable)


def _refusal(schema: dict[str, Any], unenforced: Unenforced) -> InvalidRequestError:
    sources = (it.source for it in unenforced.schemas if isinstance(it.source, dict))
    path = [key for key in _path(schema, next(sources, schema)) or () if key != "properties"]
    place = f" at {shorten('.'.join(map(str, path)))}" if path else ""
    return InvalidRequestError(
        f"it is strict, and its JSON Schema cannot be used{place}: {unenforced.reason}"
    )


def _path(value: Any, part: Any) -> list[str | int] | None:
    """The keys and indices that lead from `value` to the object `part`, compared by identity."""
    if value is part:
        return []
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (rest := _path(item, part)) is not None:
                return [key, *rest]
    return None


class SchemaDetail(IntEnum):
    """How much of a tool's schema is kept."""

    ALL = 0
    TYPES = 1  # its arguments' names and types, and which are required
    NONE = 2


class FittedTools(NamedTuple):
    """The result of `fit`. `unenforced` has the keywords of the rules that were dropped."""

    calls: ToolCallSpec
    signatures: Mapping[str, Signature]
    unenforced: frozenset[str]
    simplified: int  # the number of tools that did not keep their own schema


def fit(calls: ToolCallSpec, details: Mapping[str, SchemaDetail]) -> tuple[FittedTools, str]:
    """Choose each tool's schema, with at most the detail that `details` gives for its name.

    Also returns the Lark grammar, with its markers as text rather than as special tokens.
    """
    writer = CallWriter(calls, {})
    tools: list[Tool] = []
    written: dict[str, ToolInfo] = {}
    for tool in calls.tools:
        detail = max(details.get(tool.name, 0), bisect(_FULL, writer.fullness))
        detail = SchemaDetail.ALL if tool.strict else SchemaDetail(detail)
        with errors_name_tool(tool):
            taken, written[tool.name] = _add(writer, tool, detail)
        tools.append(taken)
    fitted = FittedTools(
        replace(calls, tools=tuple(tools)),
        {name: each.signature for name, each in written.items()},
        frozenset(keyword for each in written.values() for keyword in each.unenforced),
        sum(taken is not tool for taken, tool in zip(tools, calls.tools, strict=True)),
    )
    return fitted, writer.lark()


def _add(writer: CallWriter, tool: Tool, detail: SchemaDetail) -> tuple[Tool, ToolInfo]:
    try:
        plain = _with_detail(tool, detail)
        return plain, writer.add(plain)
    except InvalidRequestError:
        if tool.strict or detail is SchemaDetail.NONE:
            raise
    return _add(writer, tool, SchemaDetail(detail + 1))


def _with_detail(tool: Tool, detail: SchemaDetail) -> Tool:
    if detail is SchemaDetail.ALL or not tool.parameters:
        return tool
    if detail is SchemaDetail.NONE:
        return replace(tool, parameters="{}")
    schema = parse_leniently(tool.parameters)
    named = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    plain = {
        "properties": {name: {"type": _types(each)} for name, each in named.items()},
        "required": schema.get("required"),
        "additionalProperties": True,
    }
    return replace(tool, parameters=json.dumps(plain))


def _types(schema: Any, levels: int = 3) -> list[str]:
    if not isinstance(schema, dict) or not levels:
        return ["any"]
    said, branches = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    if not said and isinstance(branches, list):
        return [name for branch in branches for name in _types(branch, levels - 1)]
    names = said if isinstance(said, list) else [said or "any"]
    return [*map(str, names), *["null"] * (schema.get("nullable") is True)]
