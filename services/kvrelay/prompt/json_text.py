"""JSON text that a client wrote: a call's arguments, a tool's schema, a template's variables."""

import re

# An escaped backslash, a whole surrogate pair, or half of one.
_ESCAPE = re.compile(
    r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)


def without_half_pairs(text: str) -> str:
    """Each escape of half a surrogate pair becomes that of U+FFFD.

    JavaScript leaves one behind when it cuts a string in the middle of an emoji.
    """
    return _ESCAPE.sub(lambda escape: r"\ufffd" if escape[1] else escape[0], text)
