"""Tools, the choice among them, and earlier calls, as OpenAI's APIs write them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.tools import Tool, ToolCall, ToolChoice
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, Notes, OtherNames, SwitchedOff
from kvrelay.gateway.http.json_text import json_text
from kvrelay.gateway.http.messages import ARGUMENT_NAMES


def of_types(what: str, *types: str) -> BeforeValidator:
    """Refuses another type by its name, ahead of the fields that only such a type has."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (None, *types):
            raise ValueError(
                f"{what} of type {shorten(given['type'])} is not supported, since the only tools "
                f"here are functions that the client runs; leave it out"
            )
        return given

    return BeforeValidator(check)


def _as_text(arguments: Any) -> Any:
    """Some clients keep a call's arguments parsed, and send them back so."""
    return json_text(arguments, "a tool call") if isinstance(arguments, dict) else arguments


Arguments = Annotated[str, BeforeValidator(_as_text)]


class Function(Fields):
    # Every call is held to its schema, strict or not. The result's schema is the client's affair.
    harmless = frozenset({"cache_control", "output_schema", "strict"})
    switched_off: ClassVar[SwitchedOff] = {
        "allowed_callers": (["direct"],),
        "async": (False,),
        "defer_loading": (False,),
    }

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None

    def tool(self) -> Tool:
        schema = json_text(self.parameters, "a tool's schema") if self.parameters else ""
        return Tool(self.name, self.description, schema)


class _ChatTool(Fields):
    harmless = Function.harmless | {"type"}
    switched_off: ClassVar[SwitchedOff] = Function.switched_off

    function: Function | None = None

    def tool(self) -> Tool:
        if self.function is None:
            raise BadFieldError("tools", "a tool needs a function, which holds its name")
        return self.function.tool()


ChatTool = Annotated[_ChatTool, of_types("a tool", "function")]


class _Called(Notes):
    other_names: ClassVar[OtherNames] = {"arguments": ARGUMENT_NAMES}

    name: str
    arguments: Arguments = ""


class _ChatToolCall(Notes):
    id: str = ""
    function: _Called | None = None

    def call(self) -> ToolCall:
        if self.function is None:
            raise InvalidRequestError("a tool call needs a function, which holds its name")
        return ToolCall(self.id, self.function.name, self.function.arguments)


ChatToolCall = Annotated[_ChatToolCall, of_types("a tool call", "function")]


def qualified(namespace: str, name: str) -> str:
    """The one name under which the model knows a function of a namespace."""
    return f"{namespace}__{name}" if namespace else name


class _Named(Notes):
    """A function, by its name alone or by its whole definition."""

    name: str = ""
    namespace: str = ""


class _Chosen(_Named):
    """Chat has the name under `function`, and the Responses API has it beside the type."""

    function: _Named | None = None

    def full_name(self) -> str:
        named = self.function or self
        if not named.name:
            raise BadFieldError("tool_choice", "tool_choice needs the name of a function")
        return qualified(named.namespace, named.name)


class _Allowed(Fields):
    mode: Literal["auto", "none", "required"] = "auto"
    tools: list[Annotated[_Chosen, of_types("an allowed tool", "function")]] | None = Field(
        default=None, max_length=limits.MAX_TOOLS, fail_fast=True
    )

    def among(self, parallel: bool) -> ToolChoice:
        if self.tools == []:  # to the core, no names would mean every tool
            if self.mode == "required":
                raise BadFieldError("tool_choice", "tool_choice requires a call, and allows none")
            return ToolChoice("none")
        return ToolChoice(self.mode, tuple(each.full_name() for each in self.tools or ()), parallel)


class Choice(_Chosen, _Allowed):
    """As with a name, chat nests the allowed tools and the Responses API does not."""

    type: str = ""
    allowed_tools: _Allowed | None = None

    @classmethod
    def takes_notes(cls, given: Any) -> bool:
        return False

    def choice(self, parallel: bool) -> ToolChoice:
        if self.type == "function" or self.function or self.name:
            return ToolChoice("required", (self.full_name(),), parallel=False)
        allowed = self.allowed_tools or self
        if self.type == "allowed_tools" and allowed.tools is None:
            raise BadFieldError("tool_choice", "tool_choice needs the list of its allowed tools")
        return allowed.among(parallel)


def _wrap_mode(given: Any) -> Any:
    modes = ("auto", "none", "required")
    if isinstance(given, dict) and given.get("type") in modes:
        if other := next((name for name in given if name != "type" and given[name]), None):
            raise ValueError(f"tool_choice of type {given['type']} takes no {shorten(other)}")
        return {"mode": given["type"]}
    if not isinstance(given, str):
        return given
    if given not in modes:
        raise ValueError(
            f"tool_choice must be auto, none, required or an object; got {shorten(given)}"
        )
    return {"mode": given}


ToolChoiceField = Annotated[
    Choice, of_types("tool_choice", "function", "allowed_tools"), BeforeValidator(_wrap_mode)
]
