"""What a message has in common in every API."""

from collections.abc import Iterable
from typing import ClassVar

from kvrelay.core.request import Image
from kvrelay.gateway.http.fields import Notes, SwitchedOff

# Where other APIs keep what a call was given, and what it returned.
ARGUMENT_NAMES = ("args", "arguments", "function", "input", "parameters")
RESULT_NAMES = ("content", "output", "result", "text")


class MessageFields(Notes):
    # No notes, these: in some API they reach the model. The last two ask to continue the message.
    switched_off: ClassVar[SwitchedOff] = {
        "images": ([],),
        "reasoning": ("", {}, []),
        "reasoning_content": ("",),
        "refusal": ("",),
        "tool_calls": ([],),
        "tools": ([],),
        "partial": (False,),
        "prefix": (False,),
    }
    lacking = frozenset({"audio", "function_call"})


def on_lines(parts: Iterable[str | Image]) -> tuple[str | Image, ...]:
    """Each text starts a line, or the results "1" and "2" would read as "12"."""
    lines: list[str | Image] = []
    for part in filter(None, parts):
        follows_text = bool(lines) and isinstance(lines[-1], str)
        lines.append(f"\n{part}" if follows_text and isinstance(part, str) else part)
    return tuple(lines)
