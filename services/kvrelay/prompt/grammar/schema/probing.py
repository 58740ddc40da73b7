"""Asks llguidance about small grammars. Its regexes take linear time, as Python's do not."""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvrelay.prompt.grammar.schema.patterns import reading

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


def embedded(schema: dict[str, Any]) -> str:
    """Lark for a value that llguidance's own compiler describes."""
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"


def string_like(pattern: str, wide: bool = False) -> str:
    return embedded({"type": "string", "pattern": reading(pattern, wide)})


class Probe:
    def __init__(self) -> None:
        self._compiled: dict[str, LLMatcher] = {}
        self._found: dict[tuple[str, str], bool | None] = {}

    def fault(self, lark: str) -> str:
        """Why the expression cannot be used or allows nothing. Empty if it is sound."""
        return self._matcher(lark).get_error()

    def accepts(self, lark: str, text: str) -> bool:
        """Whether the expression allows `text` as a JSON string."""
        data = list(json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f").encode())
        return not self.fault(lark) and self._matcher(lark).validate_tokens(data) == len(data)

    def finds(self, pattern: str, text: str) -> bool | None:
        """None if the pattern cannot be compiled, or if validators would disagree."""
        if (pattern, text) not in self._found:
            is_plain = text.isascii() and text.isprintable()
            larks = [
                string_like(pattern, wide) for wide in ([False] if is_plain else [False, True])
            ]
            answers = {None if self.fault(lark) else self.accepts(lark, text) for lark in larks}
            self._found[pattern, text] = answers.pop() if len(answers) == 1 else None
        return self._found[pattern, text]

    def are_apart(self, patterns: list[str]) -> bool:
        """llguidance compiles `patternProperties` only where no key can match two."""
        keys = dict.fromkeys((reading(pattern, wide=True) for pattern in patterns), False)
        schema = {"type": "object", "patternProperties": keys, "additionalProperties": False}
        return len(keys) == len(patterns) and not self.fault(embedded(schema))

    @cached_property
    def _bytes(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        return LLTokenizer("byte")

    def _matcher(self, lark: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        if lark not in self._compiled:
            grammar = f"start: {lark}" if lark[0] == "%" else f"start: TEXT\nTEXT: {lark}"
            limits = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
            self._compiled[lark] = LLMatcher(self._bytes, grammar, log_level=0, limits=limits)
            self._compiled[lark].compute_bitmask()  # an empty language shows only now
        return self._compiled[lark]
