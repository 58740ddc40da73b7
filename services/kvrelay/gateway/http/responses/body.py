"""/v1/responses: its request, and what a response says about it."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from kvrelay.core.request import Chat, Message, Request
from kvrelay.core.tools import ToolChoice
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, SwitchedOff
from kvrelay.gateway.http.json_text import Json
from kvrelay.gateway.http.openai.chat_options import ChatOptions
from kvrelay.gateway.http.openai.constraints import ANY_OBJECT, Asked
from kvrelay.gateway.http.responses.items import NOT_STORED, Items, conversation
from kvrelay.gateway.http.responses.tools import Tools
from kvrelay.prompt.checks import images_of


class Parsed(NamedTuple):
    request: Request
    streamed: bool
    # The fields of a response that repeat its request.
    settings: Json
    # For each tool as the model knows it, the fields that name it in a call.
    names: dict[str, Json]
    # What the ids of its items are made from.
    digest: str


class _Format(Fields):
    harmless = frozenset({"description", "strict"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = Field(default="response", max_length=256)
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def asked(self) -> Iterator[Asked]:
        if (self.type == "json_schema") != (self.definition is not None):
            raise BadFieldError(
                "text.format", "text.format needs the type json_schema and a schema, or neither"
            )
        schema = ANY_OBJECT if self.type == "json_object" else self.definition
        yield "text.format", "json_schema", schema

    def reported(self) -> Json:
        if self.definition is None:
            return {"type": self.type}
        return {"type": self.type, "name": self.name, "schema": self.definition, "strict": True}


class _Text(Fields):
    harmless = frozenset({"verbosity"})

    format: _Format = _Format()


def _refuse_stored(given: Any, info: ValidationInfo) -> None:
    if given:
        raise ValueError(f"{info.field_name} is not supported: {NOT_STORED}")


def _no_logprobs(include: list[str]) -> list[str]:
    """The rest that can be included belongs to hosted tools, or stands in for a hidden thought."""
    if "message.output_text.logprobs" in include:
        raise ValueError(
            "message.output_text.logprobs is not supported; /v1/chat/completions has logprobs"
        )
    return include


_Stored = Annotated[None, BeforeValidator(_refuse_stored)]


class ResponseBody(ChatOptions):
    # A prompt that is too long is refused under any truncation, and max_tool_calls bounds only
    # hosted tools.
    harmless = ChatOptions.harmless | {
        *("access_programs", "background_options", "client_metadata", "max_tool_calls"),
        *("storage_routing", "truncation"),
    }
    switched_off: ClassVar[SwitchedOff] = {
        **ChatOptions.switched_off,
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
    }
    lacking = ChatOptions.lacking | {"prompt"}
    max_tokens_names: ClassVar[Sequence[str]] = ("max_output_tokens", *ChatOptions.max_tokens_names)

    previous_response_id: _Stored = None
    conversation: _Stored = None
    input: Items
    instructions: str | None = None
    tools: Tools = Field(default_factory=list)
    text: _Text = _Text()
    reasoning_format: Literal["auto", "deepseek", "none"] = "deepseek"
    max_output_tokens: int | None = None
    include: Annotated[list[str], Field(fail_fast=True), AfterValidator(_no_logprobs)] = Field(
        default_factory=list
    )

    def parsed(self) -> Parsed:
        if self.n != 1:
            raise BadFieldError("n", "n is not supported: a response has one answer")
        offered = [each for tool in self.tools for each in tool.offered()]
        first = [Message("system", (self.instructions,))] if self.instructions else []
        messages = first + conversation(self.input)
        (request,) = self._chat_requests(messages, (tool for tool, _ in offered))
        names = {tool.name: name for tool, name in offered}
        settings = self._settings(request, names)
        return Parsed(request, self.stream, settings, names, _digest(request))

    def _asked(self) -> Iterator[Asked]:
        yield from self.text.format.asked()
        yield from super()._asked()

    def _settings(self, request: Request, names: dict[str, Json]) -> Json:
        given = self.model_fields_set
        return {
            **{n: getattr(self, n) if n in given else None for n in ("temperature", "top_p")},
            "seed": request.sampling.seed,
            "instructions": self.instructions,
            "max_output_tokens": request.max_tokens,
            "reasoning": {"effort": self._effort(), "summary": None},
            "text": {"format": self.text.format.reported()},
            "tools": [tool.reported() for tool in self.tools],
            "tool_choice": _reported(self.tool_choice.choice(parallel=True), names),
            "parallel_tool_calls": self.parallel_tool_calls,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }


def _reported(choice: ToolChoice, names: dict[str, Json]) -> str | Json:
    # A name that is no tool's is refused later, with the core's other checks.
    tools = [{"type": "function", **names[name]} for name in choice.names if name in names]
    if not tools or choice.mode == "none":
        return choice.mode
    if not choice.parallel:
        return tools[0]
    return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}


def _digest(request: Request) -> str:
    """The same for one request and seed, and another for each turn: clients merge items by id."""
    assert isinstance(request.input, Chat)
    digest = hashlib.sha256(repr((request.sampling, request.input)).encode())
    for image in images_of(request.input):
        digest.update(image.data)
    return digest.hexdigest()[:32]
