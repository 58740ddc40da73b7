"""A request as the user gave it, before validation, templating and tokenizing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from kvrelay.core.receipt import Receipt
from kvrelay.core.sampling import Constraint, Sampling


@dataclass(frozen=True)
class Tool:
    """A function that the model may call.

    `parameters` is the JSON Schema of its arguments, as JSON text. If empty, it takes none.

    With `strict`, the request is refused if the grammar cannot enforce part of the schema.
    Otherwise the tool must check that part itself.
    """

    name: str
    description: str = ""
    parameters: str = ""
    strict: bool = False


@dataclass(frozen=True)
class ToolChoice:
    """Which tools may be called: only `names` if given, and one at most unless `parallel`."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()
    parallel: bool = True


@dataclass(frozen=True)
class ToolCall:
    """One call. `arguments` is a JSON object as text, though in a history it can be any text."""

    id: str
    name: str
    arguments: str


Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Detail(StrEnum):
    """How much of an image the model sees: its count of tiles, or a budget of pixels."""

    AUTO = "auto"
    LOW = "low"
    HIGH = "high"


@dataclass(frozen=True)
class Image:
    """An encoded image file, such as a PNG. Error messages call it by `name`, if it has one."""

    data: bytes = field(repr=False)
    detail: Detail = Detail.AUTO
    name: str = field(default="", compare=False)


@dataclass(frozen=True)
class Message:
    """One turn of a chat.

    An assistant message can have `reasoning` and `tool_calls`. A tool message holds the result of
    the call `tool_call_id`.
    """

    role: Role
    parts: tuple[str | Image, ...]
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""


@dataclass(frozen=True)
class Chat:
    """A conversation, and the options for rendering it with the chat template.

    With `continue_final_message`, the answer continues the last message instead of starting a new
    turn.

    `chat_template_kwargs` are further variables for the model's template, as JSON values. A
    `reasoning_effort` of "none" switches reasoning off, and any other switches it on.
    `inline_reasoning` says that the earlier answers have their thoughts in their text.
    """

    messages: tuple[Message, ...]
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tools: tuple[Tool, ...] = ()
    reasoning_effort: Effort | None = None
    inline_reasoning: bool = False


@dataclass(frozen=True)
class Infill:
    """Asks for the text between two others. A special token's name in either stays text."""

    prefix: str
    suffix: str


class SharedPrompt:
    """A marker shared by the `n` requests for one prompt, so that the prompt is built only once."""


@dataclass(frozen=True)
class Request:
    """A request for one answer. `input` is a conversation, an infill, raw text or token ids.

    `unset` names the options of `sampling` that the user left to the model's defaults. With
    `inline_reasoning`, reasoning stays in the text along with its markers. With `echo`, an HTTP
    answer begins with its prompt, and `max_tokens` may be 0. `prediction` is text that the answer
    is expected to resemble, used for speculative decoding. The gateway sets `tenant`: see `Prompt`.
    With a `receipt`, it asks a gateway for that earlier answer again.
    """

    input: Chat | Infill | str | tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    constraint: Constraint | None = None
    cache_salt: str = ""
    stop_token_ids: tuple[int, ...] = ()
    cache_prompt: bool = True
    shared_prompt: SharedPrompt | None = field(default=None, compare=False, repr=False)
    unset: frozenset[str] = frozenset()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning_budget: int | None = None
    inline_reasoning: bool = False
    echo: bool = False
    prediction: str = ""
    tenant: str = ""
    receipt: Receipt | None = None
