"""The items of a response's input, and the conversation that they stand for."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kvrelay.core import limits
from kvrelay.core.request import Image, Message
from kvrelay.core.tools import ToolCall
from kvrelay.gateway.http.fields import Fields, Notes, OtherNames, by_type, entries_in
from kvrelay.gateway.http.messages import ARGUMENT_NAMES, RESULT_NAMES, MessageFields, on_lines
from kvrelay.gateway.http.openai.chat import ImageUrl
from kvrelay.gateway.http.openai.tools import Arguments, qualified
from kvrelay.prompt.checks import check_limit

NOT_STORED = "this server stores no responses; send the whole conversation as input"


class _Text(Notes):
    text: str

    def part(self, image_numbers: Iterator[int]) -> str | Image:
        return self.text


class _Refusal(Notes):
    refusal: str

    def part(self, image_numbers: Iterator[int]) -> str | Image:
        return self.refusal


class _Picture(ImageUrl):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint", "type"})
    lacking = frozenset({"file_id"})

    url: str = Field(validation_alias="image_url")

    def part(self, image_numbers: Iterator[int]) -> str | Image:
        return self.image(next(image_numbers))


_PARTS: dict[str, type[Fields]] = {
    "input_text": _Text,
    "output_text": _Text,
    "text": _Text,
    "refusal": _Refusal,
    "input_image": _Picture,
}
_Content = Annotated[
    list[Annotated[_Text | _Refusal | _Picture, by_type("a part", _PARTS, "text")]],
    Field(fail_fast=True),
    BeforeValidator(lambda given: [{"text": given}] if isinstance(given, str) else given),
]


class _Message(MessageFields):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def message(self, image_numbers: Iterator[int]) -> Message:
        parts = tuple(part.part(image_numbers) for part in self.content)
        return Message("system" if self.role == "developer" else self.role, parts)


class _Reasoning(Notes):
    """Its `encrypted_content` is another server's, and means nothing to this model."""

    content: list[_Text] = Field(default_factory=list, fail_fast=True)
    summary: list[_Text] = Field(default_factory=list, fail_fast=True)

    def message(self, image_numbers: Iterator[int]) -> Message:
        thought = "\n\n".join(part.text for part in self.content or self.summary)
        return Message("assistant", (), thought)


class _Call(Notes):
    other_names: ClassVar[OtherNames] = {"arguments": ARGUMENT_NAMES}

    call_id: str
    name: str
    namespace: str = ""
    arguments: Arguments = ""

    def message(self, image_numbers: Iterator[int]) -> Message:
        call = ToolCall(self.call_id, qualified(self.namespace, self.name), self.arguments)
        return Message("assistant", (), tool_calls=(call,))


class _Result(Notes):
    other_names: ClassVar[OtherNames] = {"output": RESULT_NAMES}

    call_id: str = ""
    output: _Content = Field(default_factory=list)

    def message(self, image_numbers: Iterator[int]) -> Message:
        parts = on_lines(part.part(image_numbers) for part in self.output)
        return Message("tool", parts, tool_call_id=self.call_id)


def _no_reference(item: Any) -> Any:
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise ValueError(f"an item_reference is not supported: {NOT_STORED}, with store false")
    return item


def _count_first(items: Any) -> Any:
    """Refuse too many items or parts before an object is built for each."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if isinstance(items, list):
        check_limit("the input", len(items), "items", limits.MAX_PARTS)
        parts = sum(entries_in(items, name) for name in ("content", "output", "summary"))
        check_limit("the input", parts, "parts", limits.MAX_PARTS)
    return items


_ITEMS: dict[str, type[Fields]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _Result,
}
_Item = Annotated[
    _Message | _Reasoning | _Call | _Result,
    by_type("an item", _ITEMS, "message"),
    BeforeValidator(_no_reference),
]
Items = Annotated[list[_Item], Field(fail_fast=True), BeforeValidator(_count_first)]


def conversation(items: Iterable[_Item]) -> list[Message]:
    """A thought, a text and calls are items of their own here, and one turn to the model."""
    messages: list[Message] = []
    image_numbers = itertools.count(1)
    for item in items:
        message = item.message(image_numbers)
        if isinstance(item, _Reasoning) and not message.reasoning:
            continue
        if messages and _same_turn(messages[-1], message):
            message = _joined(messages.pop(), message)
        messages.append(message)
    return messages


def _same_turn(first: Message, second: Message) -> bool:
    twice = (first.parts and second.parts) or (first.reasoning and second.reasoning)
    return first.role == second.role == "assistant" and not twice


def _joined(first: Message, second: Message) -> Message:
    return Message(
        "assistant",
        first.parts or second.parts,
        first.reasoning or second.reasoning,
        first.tool_calls + second.tool_calls,
    )
