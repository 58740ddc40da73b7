"""A request as its author gave it: not yet checked against a model, templated or tokenized."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from kvrelay.core.sampling import Constraint, Sampling

Role = Literal["system", "user", "assistant"]


class Detail(StrEnum):
    """How many tiles an image is cut into."""

    AUTO = "auto"
    LOW = "low"
    HIGH = "high"


@dataclass(frozen=True)
class Image:
    """A picture, as the encoded file that holds it."""

    data: bytes = field(repr=False)
    detail: Detail = Detail.AUTO


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | Image, ...]


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]


@dataclass(frozen=True)
class Request:
    """`input` is a conversation, raw text or token ids."""

    input: Chat | str | tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    constraint: Constraint | None = None
    cache_salt: str = ""
