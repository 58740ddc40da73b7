"""What a message has in common in every API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, cast

from pydantic import BeforeValidator

from kvrelay.core.errors import shorten
from kvrelay.core.request import Image, Message, Role
from kvrelay.gateway.http.attachments import Piece, Unreadable, on_lines
from kvrelay.gateway.http.fields import Notes, SwitchedOff
from kvrelay.gateway.http.json_text import as_text

# An earlier call's name or arguments. They record what a model once wrote, so any value will do.
Written = Annotated[str, BeforeValidator(lambda value: as_text(value, "a tool call"))]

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


class Part(Notes):
    """One part of a message's content."""

    def pieces(self, image_numbers: Iterator[int]) -> Iterable[Piece]:
        return ()


class OtherPart(Part):
    """Audio, video, or anything else that no model here can be given."""

    type: str = ""

    def pieces(self, image_numbers: Iterator[int]) -> Iterable[Piece]:
        return [Unreadable(f"a part of type {shorten(self.type)} is not supported")]


class Thought(OtherPart):
    """A thought as a part, under any of the names that APIs and frameworks give it.

    Only an assistant's message can hold one. What is encrypted or redacted is left out.
    """

    # The first that has any text counts.
    reasoning: Any = None
    thinking: Any = None
    think: Any = None
    reasoning_content: Any = None
    text: Any = None
    content: Any = None
    summary: Any = None

    def thought(self) -> str:
        texts = (_text_in(value) for name, value in self if name != "type")
        return next(filter(None, texts), "")


THOUGHT_TYPES = (
    *("reasoning", "reasoning_content", "reasoning_text", "redacted_reasoning"),
    *("redacted_thinking", "think", "thinking"),
)


def _text_in(value: Any) -> str:
    """A string, a part with a text, or a list of either."""
    parts = value if isinstance(value, list) else [value]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n\n".join(text for text in texts if text and isinstance(text, str))


def parts_of(content: Iterable[Any], image_numbers: Iterator[int]) -> tuple[str | Image, ...]:
    return on_lines(piece for part in content for piece in part.pieces(image_numbers))


def message_of(role: str, content: Sequence[Any], image_numbers: Iterator[int]) -> Message:
    """For OpenAI's APIs, in which `developer` is another name for `system`."""
    if role != "assistant":
        known = cast(Role, "system" if role == "developer" else role)
        return Message(known, parts_of(content, image_numbers))
    said = (part for part in content if not isinstance(part, Thought))
    thoughts = (part.thought() for part in content if isinstance(part, Thought))
    return Message("assistant", parts_of(said, image_numbers), "\n".join(filter(None, thoughts)))
