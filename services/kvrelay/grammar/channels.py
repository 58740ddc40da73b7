"""Formats in which an answer is a run of messages, each with a header that names its channel.

gpt-oss's Harmony is one: https://github.com/openai/harmony/blob/main/docs/format.md. The headers of
its tool calls are in `tool_calls/formats.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay.core.errors import InvalidRequestError, shorten


@dataclass(frozen=True)
class ChannelFormat:
    """The fixed text around an answer's messages. The prompt ends with `start`, and then come:

       HEADER content end start HEADER content end start HEADER content TURN_END

    The header is `thought` for reasoning, one of `answers` for text, or `preamble` for text that
    announces a tool call. Templates write the first of the `answers`.
    """

    name: str
    start: str
    end: str
    thought: str
    preamble: str
    answers: tuple[str, ...]
    turn_ends: tuple[str, ...]
    # A template prints any reasoning effort. These map the untrained ones to the nearest.
    efforts: Mapping[str, str] = field(hash=False)

    @property
    def markup(self) -> tuple[str, ...]:
        """All of the format's fixed text inside a turn."""
        return self.start, self.end, self.thought, self.preamble, *self.answers

    def is_in(self, template: str) -> bool:
        return self.thought in template and self.answers[0] in template


HARMONY = ChannelFormat(
    "harmony",
    start="<|start|>assistant",
    end="<|end|>",
    thought="<|channel|>analysis<|message|>",
    preamble="<|channel|>commentary<|message|>",
    answers=tuple(
        f"<|channel|>final{content_type}<|message|>"
        for content_type in ("", " json", " <|constrain|>json", " <|constrain|>JSON")
    ),
    turn_ends=("<|return|>", "<|call|>"),
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)
CHANNEL_FORMATS = (HARMONY,)


def channels_named(name: str) -> ChannelFormat:
    for each in CHANNEL_FORMATS:
        if each.name == name:
            return each
    raise InvalidRequestError(f"this release has no format of channels named {shorten(name)}")


def channels_of(template: str) -> ChannelFormat | None:
    """The format whose headers a chat template's source has, if any."""
    return next((each for each in CHANNEL_FORMATS if each.is_in(template)), None)
