"""The parts that an answer can have. They come in one order: a thought, text, then tool calls."""

from dataclasses import dataclass

from kvrelay.core.tools import Tool


@dataclass(frozen=True)
class Thought:
    """The markers around it. It has `begun` if the prompt ends inside it."""

    opening: str
    closing: str
    begun: bool = False
    budget: int | None = None


@dataclass(frozen=True)
class Calls:
    """`format` names one of the call formats. With no `tools`, a call cannot even open."""

    format: str
    tools: tuple[Tool, ...]
    required: bool = False
    parallel: bool = True

    @property
    def size(self) -> int:
        return sum(len(tool.name) + len(tool.parameters) for tool in self.tools)


@dataclass(frozen=True)
class Outline:
    thought: Thought | None = None
    calls: Calls | None = None
