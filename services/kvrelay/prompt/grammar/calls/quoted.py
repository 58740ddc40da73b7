"""Gemma's notation: JSON with bare keys, and with unescaped strings between two marks."""

import re
from typing import Any

from kvrelay.prompt.grammar.calls.unescaped import Unescaped
from kvrelay.prompt.grammar.schema.probing import Probe
from kvrelay.prompt.grammar.schema.productions import Productions, literal
from kvrelay.prompt.grammar.schema.shapes import Shape

# The parser reads a bare key up to its colon. Any other key is written as a string.
_BARE_KEY = "[A-Za-z0-9_$@][A-Za-z0-9_$@. -]*"


class QuotedScalars(Unescaped):
    """`quote_id` is the mark's token, if that is a special one."""

    def __init__(self, grammar: Productions, probe: Probe, quote: str, quote_id: int | None):
        super().__init__(grammar, probe, quote)
        self._quote_id = quote_id

    def one_of(self, values: list[Any]) -> str:
        texts = [literal(value) for value in values if isinstance(value, str)]
        others = [value for value in values if not isinstance(value, str)]
        options = [self._quoted(" | ".join(texts))] if texts else []
        return self._grammar.rule(*options, *([super().one_of(others)] if others else []))

    def key(self, name: str) -> str:
        return self._grammar.leaf(literal(name)) if _is_bare(name) else self.one_of([name])

    def any_key(self, shape: Shape) -> str:
        bare = self._text(shape, self._grammar.leaf, f"/{_BARE_KEY}/")
        return self._grammar.rule(bare, self._string(shape))

    def _string(self, shape: Shape) -> str:
        return self._text(shape, self._quoted)

    def _quoted(self, text: str) -> str:
        if self._quote_id is None:  # one terminal, or the lexer would take the mark for text
            return self._grammar.lazy_leaf(f"{literal(self._end)} ({text}) {literal(self._end)}")
        quote = f"<[{self._quote_id}]>"
        return self._grammar.rule(f"{quote} {self._grammar.leaf(text)} {quote}")


def _is_bare(name: str) -> bool:
    return re.fullmatch(_BARE_KEY, re.sub(r"\w", "a", name)) is not None
