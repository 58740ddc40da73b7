"""The blocks that a message's content is made of."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field

from kvrelay.core.request import Image, Message
from kvrelay.core.tools import ToolCall
from kvrelay.gateway.http.anthropic.signatures import thought_in
from kvrelay.gateway.http.data_urls import decode_base64
from kvrelay.gateway.http.fields import Fields, Notes, OtherNames, SwitchedOff, by_type
from kvrelay.gateway.http.json_text import json_text
from kvrelay.gateway.http.messages import ARGUMENT_NAMES, RESULT_NAMES, on_lines


def content_of(*kinds: type[Fields]) -> Any:
    """The annotation for a list of such blocks, or a string that stands for one of text."""
    by_name = {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in kinds}
    block = by_type("a block", by_name, "text")
    return Annotated[
        list[Annotated[Any, block]], Field(fail_fast=True), BeforeValidator(_wrap_text)
    ]


def _wrap_text(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Text(Notes):
    type: Literal["text"]
    text: str

    def part(self, image_numbers: Iterator[int]) -> str:
        return self.text


class Base64Source(Fields):
    harmless = frozenset({"media_type"})  # the format is detected from the bytes

    type: Literal["base64"]
    data: str


class Picture(Fields):
    harmless = frozenset({"cache_control"})
    switched_off: ClassVar[SwitchedOff] = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["image"]
    source: Annotated[Base64Source, by_type("an image source", {"base64": Base64Source}, "base64")]

    def part(self, image_numbers: Iterator[int]) -> Image:
        return Image(decode_base64(self.source.data, f"image {next(image_numbers)}"))


class Thinking(Notes):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    def thought(self) -> str:
        return self.thinking or thought_in(self.signature)


class RedactedThinking(Notes):
    """Encrypted by Anthropic, so no model here could read it."""

    type: Literal["redacted_thinking"]


class ToolUse(Notes):
    other_names: ClassVar[OtherNames] = {"input": ARGUMENT_NAMES}

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.name, json_text(self.input, "a tool_use block's input"))


class ToolReference(Notes):
    """What a client's own tool search returns. It loads a tool that was deferred."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self, image_numbers: Iterator[int]) -> str:
        return f"The tool {self.tool_name} can now be called."


ResultContent: Any = content_of(Text, Picture, ToolReference)


class ToolResult(Notes):
    other_names: ClassVar[OtherNames] = {"content": RESULT_NAMES}

    type: Literal["tool_result"]
    tool_use_id: str
    content: ResultContent = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def message(self, image_numbers: Iterator[int]) -> Message:
        # No template has a place for the flag, so the model is told in words.
        mark = ("Error: ",) if self.is_error or self.status == "failed" else ()
        parts = mark + parts_of(self.content, image_numbers)
        return Message("tool", parts, tool_call_id=self.tool_use_id)


class NamedTool(Fields):
    type: Literal["tool_reference"]
    name: str


ChangedTool = Annotated[
    NamedTool, by_type("a tool", {"tool_reference": NamedTool}, "tool_reference")
]


class ToolAddition(Notes):
    type: Literal["tool_addition"]
    tool: ChangedTool


class ToolRemoval(Notes):
    type: Literal["tool_removal"]
    tool: ChangedTool


def parts_of(
    blocks: Sequence[Text | Picture | ToolReference], image_numbers: Iterator[int]
) -> tuple[str | Image, ...]:
    return on_lines(block.part(image_numbers) for block in blocks)
