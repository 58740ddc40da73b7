"""Parses the body of /v1/responses into a request, and the settings that the response repeats.

A body can refer to stored responses and their items. Parsing may run in a child process, which
cannot ask the workers for them. So such a body is parsed twice: once to find the references, and
again after they have been fetched.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Chat, Message, Request, ToolChoice
from kvrelay.core.validation import check_length
from kvrelay.gateway.account import Target
from kvrelay.gateway.http.encoding import Json, json_bytes, json_text
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, OffValues, parse_object
from kvrelay.gateway.http.openai.chat_options import ChatOptions
from kvrelay.gateway.http.openai.options import ConstraintField
from kvrelay.gateway.http.responses.items import (
    AdditionalTools,
    Configuration,
    Item,
    Items,
    TextOptions,
    ToolSearchOutput,
    as_items,
    messages_in,
)
from kvrelay.gateway.http.responses.tools import Callee, Tools, offered
from kvrelay.prompt.checks import images_of


class ParsedResponseBody(NamedTuple):
    target: Target
    request: Request
    streamed: bool
    # The fields of a response that repeat its request.
    settings: Json
    # Each tool, under the name by which the model knows it.
    callees: dict[str, Callee]
    # The stem of the output items' ids, if the response is not stored.
    digest: str
    # If it is to be stored, each item of the conversation so far as JSON.
    conversation: list[bytes] | None = None


class PreviousResponse(Fields):
    """The conversation of a previous response."""

    previous_response: Items


def _no_conversation(given: Any) -> None:
    if given:
        raise ValueError("conversation is not supported; use previous_response_id")


def _no_logprobs(include: list[str]) -> list[str]:
    """Refuse logprobs. Other `include` values concern hosted tools or encrypted reasoning."""
    if "message.output_text.logprobs" in include:
        raise ValueError(
            "message.output_text.logprobs is not supported; /v1/chat/completions has logprobs"
        )
    return include


class ResponseBody(ChatOptions):
    # A prompt that is too long is refused under any truncation, and max_tool_calls bounds only
    # hosted tools.
    ignored_fields = (ChatOptions.ignored_fields - {"store"}) | {
        *("access_programs", "background_options", "client_metadata", "max_tool_calls"),
        *("image", "storage_routing", "truncation"),
    }
    off_values: ClassVar[OffValues] = {
        **ChatOptions.off_values,
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
    }
    unsupported_fields = ChatOptions.unsupported_fields | {"prompt", "prompt_logprobs"}
    max_tokens_names: ClassVar[Sequence[str]] = ("max_output_tokens", *ChatOptions.max_tokens_names)

    store: Annotated[bool, BeforeValidator(lambda given: given not in (False, "false"))] = True
    previous_response_id: str | None = None
    conversation: Annotated[None, BeforeValidator(_no_conversation)] = None
    input: Items
    instructions: str | None = None
    tools: Tools = Field(default_factory=list)
    text: TextOptions = TextOptions()
    reasoning_format: Literal["auto", "deepseek", "none"] = "deepseek"
    max_output_tokens: int | None = None
    include: Annotated[list[str], Field(fail_fast=True), AfterValidator(_no_logprobs)] = Field(
        default_factory=list
    )

    def parsed(self, earlier: Sequence[Item] = ()) -> ParsedResponseBody:
        """`earlier` is the conversation that `previous_response_id` stands for."""
        if self.n != 1:
            raise BadFieldError("n", "n is not supported: a response has one answer")
        history = [*earlier, *self.input]
        updates = {
            name: value
            for item in history
            if isinstance(item, Configuration)
            for name, value in item
            if value is not None
        }
        return self.model_copy(update=updates)._parsed(history)

    def _parsed(self, history: Sequence[Item]) -> ParsedResponseBody:
        added = (t for it in history if isinstance(it, AdditionalTools) for t in it.tools)
        found = [t for it in history if isinstance(it, ToolSearchOutput) for t in it.tools]
        choice = self.tool_choice.choice(parallel=True)
        offers = offered(self.tools, list(added), found, choice.names)
        first = [Message("system", (self.instructions,))] if self.instructions else []
        messages = first + messages_in(history)
        (request,) = self._chat_requests(messages, (offer.tool for offer in offers))
        callees = {offer.tool.name: offer.callee for offer in offers}
        settings = self._settings(request) | {"tool_choice": _reported(choice, callees)}
        return ParsedResponseBody(
            self.target(), request, self.stream, settings, callees, _digest(request)
        )

    def _asked(self) -> Iterator[ConstraintField]:
        yield from self.text.format.asked()
        yield from super()._asked()

    def _settings(self, request: Request) -> Json:
        given = self.model_fields_set
        return {
            **{n: getattr(self, n) if n in given else None for n in ("temperature", "top_p")},
            "seed": request.sampling.seed,
            "instructions": self.instructions,
            "max_output_tokens": request.max_tokens,
            "reasoning": {"effort": self._effort(), "summary": None},
            "text": {"format": self.text.format.reported()},
            "parallel_tool_calls": self.parallel_tool_calls,
            "background": False,
            "previous_response_id": self.previous_response_id or None,
            "store": self.store,
            "truncation": "disabled",
        }


def _reported(choice: ToolChoice, callees: dict[str, Callee]) -> str | Json:
    # A name that is no tool's is refused later, with the core's other checks.
    chosen = (callees[name] for name in choice.names if name in callees)
    tools = [{"type": callee.type, **callee.naming} for callee in chosen]
    if not tools or choice.mode == "none":
        return choice.mode
    if not choice.parallel:
        return tools[0]
    return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}


def _digest(request: Request) -> str:
    """A hash of the request and seed. It must differ between turns: clients merge items by id."""
    assert isinstance(request.input, Chat)
    digest = hashlib.sha256(repr((request.sampling, request.input)).encode())
    for image in images_of(request.input):
        digest.update(image.data)
    return digest.hexdigest()[:32]


# The longest `tools` or `metadata` that a response repeats. Only deferred and hosted tools can make
# a list this long.
_ECHOED_CHARACTERS = 2 * limits.MAX_TOOL_BYTES


class References(NamedTuple):
    previous_response_id: str
    item_ids: list[str]


class Fetched(NamedTuple):
    """Items as JSON: the previous response's whole conversation, and those referred to by id."""

    conversation: Sequence[bytes]
    items: Mapping[str, bytes]


def parse(raw: bytearray, fetched: Fetched | None = None) -> ParsedResponseBody | References:
    given = parse_object(raw)
    previous = given.get("previous_response_id")
    previous = previous if isinstance(previous, str) else ""
    if previous and given.get("input") is None:
        given["input"] = []
    if isinstance(items := as_items(given.get("input")), list):
        check_length("the input", len(items), "items", limits.MAX_PARTS)
        ids = list(map(referent, items))
        if fetched:
            given["input"] = items = [
                item if id is None else json.loads(fetched.items[id])
                for item, id in zip(items, ids, strict=True)
            ]
        elif previous or any(id is not None for id in ids):
            return References(previous, [id for id in ids if id is not None])
    earlier = list(fetched.conversation if fetched else ())
    body = ResponseBody.from_object(given)
    try:
        history = PreviousResponse.from_object(
            {"previous_response": list(map(json.loads, earlier))}
        )
        conversation = [*earlier, *map(json_bytes, items)] if body.store else None
    except RecursionError:
        raise InvalidRequestError("the input is nested too deeply") from None
    parsed = body.parsed(history.previous_response)
    repeated = {"tools": _echo(given, "tools", []), "metadata": _echo(given, "metadata", {})}
    return parsed._replace(settings=parsed.settings | repeated, conversation=conversation)


def _echo(given: Json, name: str, empty: Any) -> Any:
    """A field as the response repeats it. One that would hold up the event loop is left empty."""
    value = given.get(name)
    fits = isinstance(value, type(empty)) and len(json_text(value, name)) <= _ECHOED_CHARACTERS
    return value if fits else empty


def referent(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    bare = item.keys() - {"type"} == {"id"} and not item.get("type")
    return str(item.get("id")) if bare or item.get("type") == "item_reference" else None
