"""A request's `tools` and `tool_choice`."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.tools import Tool, ToolChoice
from kvrelay.gateway.http.fields import Fields
from kvrelay.gateway.http.json_text import json_text


def _refuse_built_in(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if tool.get("type") not in (None, "custom"):
        raise ValueError(
            f"a tool of type {shorten(tool['type'])} is not supported; the server neither runs "
            f"nor defines tools, so give each one a name and an input_schema, and no type"
        )
    if isinstance(callers := tool.get("allowed_callers"), list) and "direct" not in callers:
        raise ValueError('allowed_callers must include "direct", since the server runs no code')
    return tool


class CustomTool(Fields):
    # Arguments always meet their schema, and are always streamed as they come.
    harmless = frozenset(
        {"type", "allowed_callers", "cache_control", "strict", "eager_input_streaming"}
    )

    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[Any] = Field(default_factory=list)
    defer_loading: bool = False

    def tool(self) -> Tool:
        label, description = f"the tool {shorten(self.name)}", self.description
        if self.input_examples:
            description += f"\nExamples of its input: {json_text(self.input_examples, label)}"
        return Tool(self.name, description, json_text(self.input_schema, label))


Tools = Annotated[
    list[Annotated[CustomTool, BeforeValidator(_refuse_built_in)]],
    Field(fail_fast=True, max_length=limits.MAX_TOOLS),
]


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def tool_choice(self) -> ToolChoice:
        if (self.type == "tool") != bool(self.name):
            raise InvalidRequestError('tool_choice has a name if, and only if, its type is "tool"')
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        parallel = not self.disable_parallel_tool_use
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


def offered(
    tools: Sequence[CustomTool], choice: Choice, changes: Iterable[tuple[str, bool]]
) -> tuple[Tool, ...]:
    """Those that the model is told of: all but the withdrawn and the still deferred."""
    loaded = {choice.name: True} | dict(changes)  # to choose a deferred tool is to load it
    return tuple(each.tool() for each in tools if loaded.get(each.name, not each.defer_loading))
