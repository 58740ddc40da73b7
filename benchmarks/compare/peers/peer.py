"""What is asked of every engine."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal

# One stream after a short prompt, one after a long prompt, or several streams.
Kind = Literal["short", "long", "batch"]
EVERY_KIND: tuple[Kind, ...] = ("short", "long", "batch")
_LONG_PROMPT = 1024

# Tokens a second, by measure.
Rates = dict[str, float]


@dataclass(frozen=True)
class Shape:
    """Streams with prompts of their own, which each take `steps` steps after a first token."""

    streams: int
    prompt: int
    steps: int

    @property
    def kind(self) -> Kind:
        if self.streams > 1:
            return "batch"
        return "long" if self.prompt >= _LONG_PROMPT else "short"

    @property
    def titles(self) -> dict[str, str]:
        """Of the measures that a run gives."""
        if self.streams > 1:
            return {self._decode: f"{self._decode} in total"}
        return {
            "prefill": f"prefill of {self.prompt:,} tokens",
            self._decode: f"{self._decode} at {self.prompt:,} context",
        }

    def rates(self, prompt_seconds: float, step_seconds: float) -> Rates:
        prefill = {"prefill": self.prompt / prompt_seconds} if self.streams == 1 else {}
        return prefill | {self._decode: self.streams * self.steps / step_seconds}

    @property
    def _decode(self) -> str:
        return {1: "one stream", 8: "eight streams"}.get(self.streams, f"{self.streams} streams")


Run = Callable[[Shape], Awaitable[Rates]]


@dataclass(frozen=True)
class Peer:
    """`settings` are those worth trying, each with the kinds of shape that it might help.

    The first two are its likeliest best with float16 KV and with 8-bit KV, for every kind.
    """

    name: str
    settings: Mapping[str, Collection[Kind]]
    open: Callable[[str], AbstractAsyncContextManager[Run]]


def measures(shapes: Iterable[Shape]) -> dict[str, Shape]:
    """The run that gives each measure. No two of `shapes` may have as many streams."""
    return {measure: shape for shape in shapes for measure in shape.titles}
