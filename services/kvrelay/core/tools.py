"""Tools that a model may call, and its calls."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Tool:
    """`parameters` is the JSON Schema of its arguments, as JSON text. Without one it takes none.

    With `strict`, a rule that cannot be enforced refuses the request, and is not left to the tool.
    """

    name: str
    description: str = ""
    parameters: str = ""
    strict: bool = False


@dataclass(frozen=True)
class ToolChoice:
    """With `names`, only those tools can be called. Without `parallel`, one call is the most."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()
    parallel: bool = True


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is the JSON text of an object. In a history it can be any text."""

    id: str
    name: str
    arguments: str
