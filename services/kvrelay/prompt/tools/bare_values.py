"""Where strings have no quotes, only the schema can say whether `5` is a number or a text."""

import re
from collections.abc import Mapping

# The kinds of value that each argument of one tool can have. None stands for any unnamed key.
Kinds = Mapping[str | None, frozenset[str]]

# Templates print these as Python does, and so models learn to.
WORDS = {"True": True, "False": False, "None": None}
_PATTERNS = {
    "null": "null|None",
    "boolean": "[tT]rue|[fF]alse",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}


def pattern_of(kinds: frozenset[str]) -> str:
    """Matches all that reads as one of these kinds, strings aside. Empty if nothing does."""
    return "|".join(pattern for kind, pattern in _PATTERNS.items() if kind in kinds)


def is_text(written: str, kinds: frozenset[str]) -> bool:
    pattern = pattern_of(kinds)
    return not (pattern and re.fullmatch(pattern, written))
