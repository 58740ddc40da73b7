"""Qwen's notation: an element for each argument, which holds a bare string or else JSON."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from kvrelay.prompt.grammar.calls.unescaped import Unescaped
from kvrelay.prompt.grammar.schema.expansion import Narrow
from kvrelay.prompt.grammar.schema.nodes import Nodes, node, only
from kvrelay.prompt.grammar.schema.objects import Objects
from kvrelay.prompt.grammar.schema.probing import Probe
from kvrelay.prompt.grammar.schema.productions import Productions, literal
from kvrelay.prompt.grammar.schema.shapes import Shape
from kvrelay.prompt.tools.bare_values import WORDS, Kinds, is_text, pattern_of
from kvrelay.prompt.tools.formats import FUNCTION_END, PARAMETER, PARAMETER_END

_END = literal(f"\n{PARAMETER_END}")


class XmlArguments(Objects):
    """A string that reads as another kind of value which the argument can have is never written.

    So the parser needs the kinds of each argument, which `write_all` gives. `value` writes JSON.
    """

    comma = ""

    def __init__(self, grammar: Productions, narrow: Narrow, value: Callable[[Nodes], str]) -> None:
        self._bare = _BareScalars(grammar, narrow.probe)
        super().__init__(grammar, narrow, self._bare, value, arguments=True)
        self._pending: list[tuple[str, str | None, Nodes]] = []

    def write_all(self, shapes: list[Shape]) -> tuple[str, Kinds]:
        start = self.write_any(shapes)
        found: dict[str | None, set[str]] = defaultdict(set)
        for _, name, schemas in self._pending:
            found[name].update(shape.kind for shape in self._narrow.shapes(schemas))
        # What one branch of the schema names can be an unnamed key in another.
        shared = set().union(*found.values()) if None in found and len(shapes) > 1 else set()
        kinds = {name: frozenset(each | shared) for name, each in found.items()}
        for rule, name, schemas in self._pending:
            self._define(rule, schemas, kinds[name])
        return start, kinds

    def _enclosed(self, members: str) -> str:
        return f"{members} {literal(FUNCTION_END)}"

    def _pair(self, key: str, name: str | None, schemas: Nodes) -> str:
        rule = self._grammar.rule()
        self._pending.append((rule, name, schemas))
        return f'{key} {rule} "\\n"'

    def _define(self, rule: str, schemas: Nodes, kinds: frozenset[str]) -> None:
        shapes = self._narrow.shapes(schemas)
        if others := sorted({shape.kind for shape in shapes} - {"string"}):
            self._grammar.add(rule, f"{self._value((*schemas, node(only(*others))))} {_END}")
        for shape in shapes:
            for option in self._bare.options(shape, kinds):
                self._grammar.add(rule, option)


class _BareScalars(Unescaped):
    def __init__(self, grammar: Productions, probe: Probe) -> None:
        super().__init__(grammar, probe, PARAMETER_END)

    def key(self, name: str) -> str:
        if ">" in name:
            return self._grammar.refused("this model cannot write a name with > in it")
        return self._grammar.leaf(literal(f"{PARAMETER}{name}>\n"))

    def any_key(self, shape: Shape) -> str:
        def tag(text: str) -> str:
            return self._grammar.leaf(f'{literal(PARAMETER)} ({text}) ">\\n"')

        return self._text(shape, tag, r"/[^>\n]+/")

    def options(self, shape: Shape, kinds: frozenset[str]) -> list[str]:
        """Rules for the shape's values other than as JSON, each with the element's end."""
        values = self.values(shape)
        if shape.kind != "string":
            words = [word for word, value in WORDS.items() if _is_among(value, values or [])]
            return [f"{self._grammar.leaf(literal(word))} {_END}" for word in words]
        if shape["refusal"]:
            return [self._grammar.refused(shape["refusal"][0])]
        if values is not None:
            texts = [literal(value) for value in values if is_text(value, kinds)]
            return [self._ended(" | ".join(texts))] if texts else []
        narrowing = [f"~/{pattern}/"] if (pattern := pattern_of(kinds)) else []
        return [self._text(shape, self._ended, *narrowing)]

    def _ended(self, text: str) -> str:
        """One terminal, or the lexer would take the end for text.

        A model that leaves out the line break before the end must not be kept inside the string.
        """
        unbroken = rf"(({text}) & ~/(?s:.*)\n/) {literal(PARAMETER_END)}"
        return self._grammar.lazy_leaf(f"({text}) {_END} | {unbroken}")


def _is_among(value: Any, values: list[Any]) -> bool:
    return any(value is each for each in values)
