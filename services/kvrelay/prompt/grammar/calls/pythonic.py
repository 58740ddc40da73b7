"""LFM's notation: Python's keyword arguments, whose values are Python's or JSON's."""

from collections.abc import Callable
from typing import Any

from kvrelay.prompt.grammar.calls.escaped import UNICODE_ESCAPE
from kvrelay.prompt.grammar.calls.unescaped import expression
from kvrelay.prompt.grammar.schema.expansion import Narrow
from kvrelay.prompt.grammar.schema.nodes import Nodes
from kvrelay.prompt.grammar.schema.objects import Objects
from kvrelay.prompt.grammar.schema.productions import Productions, literal
from kvrelay.prompt.grammar.schema.scalars import Scalars, spelled
from kvrelay.prompt.grammar.schema.shapes import Shape
from kvrelay.prompt.tools.python_values import is_bare

_HEX = "[0-9a-fA-F]"
_BEYOND_16_BITS = rf"\\U00(0[1-9a-fA-F]|10){_HEX}{{4}}"
_ESCAPE = rf"""\\['"\\abfnrtv]|\\x{_HEX}{{2}}|{UNICODE_ESCAPE}|{_BEYOND_16_BITS}"""
# As in '\d', where Python keeps the backslash. A length would count its two characters as one.
_NO_ESCAPE = r"""\\[^'"\\abfnrtvxuUN0-7\x00-\x1F]"""
# Python refuses a bare line break in a string, but templates print one, and so models learn to.
_CONTROLS = r"\x00-\x08\x0B-\x1F\x7F"
_NEEDS_NO_ESCAPE = r"/[^'\\\x00-\x1F\x7F]*/"
_UNNAMED_KEY = r"/[A-Za-z0-9_$@][A-Za-z0-9_$@.-]*/"
_LONGEST = 2**31  # llguidance counts in 32 bits


class PythonScalars(Scalars):
    """Each value can be spelled as in JSON, and most as in Python too."""

    def one_of(self, values: list[Any]) -> str:
        texts = (text for value in values for text in (spelled(value), _in_python(value)))
        return self._grammar.leaf(" | ".join(dict.fromkeys(map(literal, texts))))

    def any_key(self, shape: Shape) -> str:
        if shape.rules.keys() == {"not values"}:
            return self._grammar.rule(super().any_key(shape), *self._single_quoted(shape))
        return self.write(shape)

    def _string(self, shape: Shape) -> str:
        is_empty = shape.most is not None and shape.least > shape.most
        if is_empty or shape.rules.keys() - {"typed", "least", "most"}:
            return self._grammar.rule(super()._string(shape), *self._single_quoted(shape))
        return self._grammar.leaf(" | ".join(_any_text(shape, quote) for quote in "'\""))

    def _single_quoted(self, shape: Shape) -> list[str]:
        """Rules are checked on the text as it is written, so it can have no escapes.

        If a pattern allows a character that needs one, a model that had opened a single quote
        could not write it. It is held to double quotes instead.
        """
        if shape["pattern"] and self._meeting(shape, f"~{_NEEDS_NO_ESCAPE}"):
            return []
        text = self._meeting(shape, _NEEDS_NO_ESCAPE)
        return [self._grammar.leaf(f'''"'" ({text}) "'"''')] if text else []

    def _meeting(self, shape: Shape, narrowing: str) -> str | None:
        """Lark for the shape's strings that also meet `narrowing`, if there are any."""
        text = expression(shape, narrowing)
        return None if text is None or self._probe.fault(f'({text}) "."') else text


class KeywordArguments(Objects):
    """What stands between a call's parentheses. `value` writes with PythonScalars."""

    def __init__(self, grammar: Productions, narrow: Narrow, value: Callable[[Nodes], str]) -> None:
        super().__init__(grammar, narrow, _Keywords(grammar, narrow.probe), value, arguments=True)

    def _enclosed(self, members: str) -> str:
        return members

    def _pair(self, key: str, name: str | None, schemas: Nodes) -> str:
        return f'{key} "=" {self._value(schemas)}'


class _Keywords(PythonScalars):
    def key(self, name: str) -> str:
        return self._grammar.leaf(literal(name)) if is_bare(name) else super().key(name)

    def any_key(self, shape: Shape) -> str:
        bare = self._meeting(shape, _UNNAMED_KEY)
        return self._grammar.rule(
            super().any_key(shape), *([self._grammar.leaf(bare)] if bare else [])
        )


def _any_text(shape: Shape, quote: str) -> str:
    character = rf"[^{quote}\\{_CONTROLS}]|{_ESCAPE}"
    if shape.most is None and not shape.least:
        return f"/{quote}({character}|{_NO_ESCAPE})*{quote}/"
    most = "" if shape.most is None else min(shape.most, _LONGEST)
    return f"/{quote}({character}){{{shape.least},{most}}}{quote}/"


def _in_python(value: Any) -> str:
    if isinstance(value, str):
        return "'" + spelled(value)[1:-1].replace('\\"', '"').replace("'", "\\'") + "'"
    return str(value) if value is None or isinstance(value, bool) else spelled(value)
