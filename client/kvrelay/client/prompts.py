"""The pieces of a conversation: messages, and the images in them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from kvrelay.client.errors import InvalidRequestError
from kvrelay.client.tools import ToolCall
from kvrelay.v1 import inference_pb2 as pb

Role = Literal["system", "user", "assistant", "tool"]
Detail = Literal["auto", "low", "high", "original"]

_ROLES = {
    "system": pb.ROLE_SYSTEM,
    "user": pb.ROLE_USER,
    "assistant": pb.ROLE_ASSISTANT,
    "tool": pb.ROLE_TOOL,
}
_DETAILS = {
    "auto": pb.IMAGE_DETAIL_AUTO,
    "low": pb.IMAGE_DETAIL_LOW,
    "high": pb.IMAGE_DETAIL_HIGH,
    "original": pb.IMAGE_DETAIL_HIGH,
}


@dataclass(frozen=True)
class Image:
    """A picture, as the encoded file that holds it. The server detects the format."""

    data: bytes = field(repr=False)
    detail: Detail = "auto"

    @classmethod
    def open(cls, path: str | os.PathLike[str], detail: Detail = "auto") -> Self:
        try:
            return cls(Path(path).read_bytes(), detail)
        except OSError as error:
            raise InvalidRequestError(
                f"cannot read image {os.fspath(path)!r:.200}: {error.strerror}"
            ) from error

    def to_proto(self) -> pb.Image:
        if self.detail not in _DETAILS:
            raise InvalidRequestError(f"detail must be auto, low or high, not {self.detail!r:.60}")
        return pb.Image(data=self.data, detail=_DETAILS[self.detail])


ImageSource = Image | bytes | str | os.PathLike[str]


def as_image(source: ImageSource) -> Image:
    """An `Image`, from one, from a file's bytes or from its path."""
    if isinstance(source, Image):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return Image(bytes(source))
    if isinstance(source, str | os.PathLike):
        return Image.open(source)
    raise InvalidRequestError(
        f"an image must be an Image, a path or a file's bytes, not {type(source).__name__}"
    )


@dataclass(frozen=True)
class Message:
    """One turn of a conversation: a text, or texts and images in order.

    An assistant's can have `reasoning` and `tool_calls`. A tool's is the result of one call.
    """

    role: Role
    content: str | Sequence[str | Image]
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""

    @classmethod
    def result(cls, call: ToolCall, content: str | Sequence[str | Image]) -> Self:
        """What the tool gave for `call`."""
        return cls("tool", content, tool_call_id=call.id)

    def to_proto(self) -> pb.Message:
        if self.role not in _ROLES:
            raise InvalidRequestError(
                f"role must be system, user, assistant or tool, not {self.role!r:.60}"
            )
        # A dict, such as a tool's result, would otherwise be read as a list of its keys.
        many = isinstance(self.content, Iterable) and not isinstance(self.content, str | Mapping)
        return pb.Message(
            role=_ROLES[self.role],
            parts=[_part(part) for part in (self.content if many else [self.content])],
            reasoning=checked_text("a message's reasoning", self.reasoning),
            tool_calls=[call.to_proto() for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )


def _part(part: object) -> pb.Part:
    if isinstance(part, Image):
        return pb.Part(image=part.to_proto())
    if not isinstance(part, str):
        raise InvalidRequestError(f"a message holds str and Image, not {type(part).__name__}")
    return pb.Part(text=checked_text("a message", part))


def checked_text(name: str, text: str) -> str:
    """Refuse half a surrogate pair by name, before protobuf does so obscurely."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{name} is not valid Unicode at character {error.start}"
        ) from error
    return text
