"""A response's tools: functions, alone or in namespaces."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvrelay.core import limits
from kvrelay.core.tools import Tool
from kvrelay.gateway.http.fields import Fields, by_type, entries_in
from kvrelay.gateway.http.json_text import Json
from kvrelay.gateway.http.openai.tools import Function, of_types, qualified
from kvrelay.prompt.checks import check_limit

# A tool as the model knows it, and the fields that name it in a call.
Offered = tuple[Tool, Json]


class _Function(Function):
    harmless = Function.harmless | {"type"}

    def offered(self) -> Iterator[Offered]:
        yield self.tool(), {"name": self.name}

    def reported(self) -> Json:
        return {"type": "function", **dict(self), "strict": True}


class _Namespace(Fields):
    """No template knows of namespaces, so each of its functions gets a longer name."""

    harmless = frozenset({"type"})

    name: str = Field(max_length=limits.MAX_TOOL_NAME_CHARACTERS)
    description: str = Field("", max_length=limits.MAX_TOOL_BYTES)
    tools: list[Annotated[_Function, of_types("a tool", "function")]] = Field(fail_fast=True)

    def offered(self) -> Iterator[Offered]:
        # Said once, since it can be an MCP server's whole manual.
        preface = f"{qualified(self.name, '*')}: {self.description}\n\n" if self.description else ""
        for function in self.tools:
            name, description = qualified(self.name, function.name), preface + function.description
            tool = replace(function.tool(), name=name, description=description)
            yield tool, {"name": function.name, "namespace": self.name}
            preface = ""

    def reported(self) -> Json:
        return {**dict(self), "type": "namespace", "tools": [f.reported() for f in self.tools]}


def _count_first(tools: Any) -> Any:
    if isinstance(tools, list):
        count = sum(entries_in([each], "tools") or 1 for each in tools[: limits.MAX_TOOLS + 1])
        check_limit("the request", max(count, len(tools)), "tools", limits.MAX_TOOLS)
    return tools


_Tool = Annotated[
    _Function | _Namespace,
    by_type("a tool", {"function": _Function, "namespace": _Namespace}, "function"),
    of_types("a tool", "function", "namespace"),
]
Tools = Annotated[list[_Tool], Field(fail_fast=True), BeforeValidator(_count_first)]
