"""Writes the grammar of all of an answer's calls, from their opening marker on."""

from typing import NamedTuple

from kvrelay.core.outline import Calls
from kvrelay.core.tools import Tool
from kvrelay.prompt.grammar.calls.escaped import EscapedScalars
from kvrelay.prompt.grammar.calls.pythonic import KeywordArguments, PythonScalars
from kvrelay.prompt.grammar.calls.quoted import QuotedScalars
from kvrelay.prompt.grammar.calls.xml import XmlArguments
from kvrelay.prompt.grammar.schema.expansion import Narrow, too_complex
from kvrelay.prompt.grammar.schema.nodes import Members, Nodes, Rule, node, only
from kvrelay.prompt.grammar.schema.probing import Probe
from kvrelay.prompt.grammar.schema.productions import Productions, literal
from kvrelay.prompt.grammar.schema.reading import read_schema
from kvrelay.prompt.grammar.schema.scalars import Scalars
from kvrelay.prompt.grammar.schema.writing import Writer
from kvrelay.prompt.schema_text import parse_schema
from kvrelay.prompt.tokenizer.spelling import Specials, split_text
from kvrelay.prompt.tools.bare_values import Kinds
from kvrelay.prompt.tools.formats import format_named

_SAY_MORE = frozenset(
    {"additionalProperties", "patternProperties", "required", "minProperties"}
    | {"$ref", "allOf", "anyOf", "oneOf"}
)


class CallGrammar(NamedTuple):
    lark: str
    kinds: dict[str, Kinds]  # by tool, and only for the xml notation


def write_calls(calls: Calls, specials: Specials) -> CallGrammar:
    """Raises InvalidRequestError if any one of the tools cannot be called."""
    try:
        return _CallWriter(calls, specials).write()
    except RecursionError:
        raise too_complex() from None


class _CallWriter:
    def __init__(self, calls: Calls, specials: Specials) -> None:
        self._calls = calls
        self._format = format_named(calls.format)
        self._specials = specials
        self._grammar, self._probe = Productions(), Probe()
        self._kinds: dict[str, Kinds] = {}

    def write(self) -> CallGrammar:
        format, grammar = self._format, self._grammar
        each = [self._call(tool) for tool in self._calls.tools]
        call = grammar.rule(*each)
        opening = grammar.rule(*(self._markup("".join(it)) for it in format.openings))
        more = ""
        if self._calls.parallel and format.between is not None:
            more = f"({self._markup(format.between)} {call})*"
        start = grammar.rule()
        grammar.add(start, f"{opening} {call} {more} {self._markup(format.closing)}", also=each)
        return CallGrammar(grammar.text(start), self._kinds)

    def _call(self, tool: Tool) -> str:
        name = self._grammar.leaf(literal(tool.name))
        before, after = self._format.before_arguments, self._format.after_arguments
        return self._grammar.rule(
            f"{name} {self._markup(before)} {self._arguments(tool)} {self._markup(after)}"
        )

    def _arguments(self, tool: Tool) -> str:
        format, grammar, narrow = self._format, self._grammar, Narrow(self._probe)
        writer = Writer(grammar, narrow, self._scalars(), arguments=True)
        if format.notation == "xml":
            xml = XmlArguments(grammar, narrow, writer.value)
            rule, self._kinds[tool.name] = xml.write_all(narrow.shapes(_schemas(tool)))
        elif format.notation == "pythonic":
            keywords = KeywordArguments(grammar, narrow, writer.value)
            rule = keywords.write_any(narrow.shapes(_schemas(tool)))
        else:
            rule = writer.value(_schemas(tool))
        writer.finish()
        return rule

    def _scalars(self) -> Scalars:
        format, grammar, probe = self._format, self._grammar, self._probe
        if format.notation == "quoted":
            return QuotedScalars(grammar, probe, format.quote, self._specials.get(format.quote))
        if format.notation == "pythonic":
            return PythonScalars(grammar, probe)
        return EscapedScalars(grammar, probe)

    def _markup(self, text: str) -> str:
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else self._grammar.leaf(literal(piece))
            for piece in split_text(text, self._specials)
        )


def _schemas(tool: Tool) -> Nodes:
    schema = parse_schema(tool.parameters or '{"properties": {}}')
    rules = [only("object")]
    # The usual way to say that a tool takes nothing. Further in, it stands for any object.
    said = (keyword for keyword, value in schema.items() if value != [])
    if schema.get("properties") == {} and _SAY_MORE.isdisjoint(said):
        rules.append(Rule("members", Members({}, {}, node(only())), "object"))
    return node(*rules), read_schema(schema)
