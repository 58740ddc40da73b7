"""Tools that a model may call, and its calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from kvrelay.v1 import inference_pb2 as pb

ToolMode = Literal["auto", "none", "required"]

_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}


@dataclass(frozen=True)
class Tool:
    """`parameters` is the JSON Schema of its arguments. Without one it takes none.

    With `strict`, a rule that cannot be enforced refuses the request, and is not left to the tool.
    """

    name: str
    description: str = ""
    parameters: str | Mapping[str, Any] | None = None
    strict: bool = False

    def to_proto(self) -> pb.Tool:
        schema = "" if self.parameters is None else json_text(self.parameters)
        return pb.Tool(
            name=self.name, description=self.description, parameters=schema, strict=self.strict
        )


@dataclass(frozen=True)
class ToolChoice:
    """With `names`, only those tools can be called. Without `parallel`, one call is the most."""

    mode: ToolMode = "auto"
    names: str | Sequence[str] = ()
    parallel: bool = True

    @classmethod
    def named(cls, name: str) -> Self:
        """Exactly one call, of this tool."""
        return cls("required", (name,), parallel=False)

    def to_proto(self) -> pb.ToolChoice:
        if not isinstance(self.mode, str) or self.mode not in _MODES:
            raise ValueError(
                f"give auto, none, required or ToolChoice.named(NAME), not {self.mode!r:.50}"
            )
        names = [self.names] if isinstance(self.names, str) else self.names
        return pb.ToolChoice(mode=_MODES[self.mode], names=names, parallel=self.parallel)


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is the JSON text of an object. In an answer, it meets the tool's schema."""

    id: str
    name: str
    arguments: str

    @property
    def input(self) -> dict[str, Any]:
        """The arguments, parsed."""
        parsed: dict[str, Any] = json.loads(self.arguments or "{}")
        return parsed

    @classmethod
    def from_proto(cls, call: pb.ToolCall) -> Self:
        return cls(call.id, call.name, call.arguments)

    def to_proto(self) -> pb.ToolCall:
        return pb.ToolCall(id=self.id, name=self.name, arguments=json_text(self.arguments))


@dataclass(frozen=True)
class ToolCallDelta:
    """More of the JSON text of one call's arguments. Only its first has an `id` and a `name`."""

    call_index: int
    id: str = ""
    name: str = ""
    arguments: str = ""

    @classmethod
    def from_proto(cls, delta: pb.ToolCallDelta) -> Self:
        return cls(delta.call_index, delta.id, delta.name, delta.arguments)


def json_text(value: str | Mapping[str, Any]) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(dict(value), ensure_ascii=False, separators=(",", ":"))
