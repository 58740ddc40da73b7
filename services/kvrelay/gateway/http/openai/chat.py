"""/v1/chat/completions: its request, and the shape of its choices."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Chat, Detail, Image, Message, Request
from kvrelay.gateway.http.data_urls import decode_data_url
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields
from kvrelay.gateway.http.openai.options import Options
from kvrelay.gateway.http.openai.replies import Json, json_logprob
from kvrelay.output.events import PositionLogprobs, TokenLogprob
from kvrelay.prompt.checks import check_limit


def _wrap_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _wrap_text(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class ContentPart(Fields):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_wrap_url)] = None

    def part(self, image_numbers: Iterator[int]) -> str | Image:
        if self.type == "text" and self.text is not None and self.image_url is None:
            return self.text
        if self.type == "image_url" and self.image_url is not None and self.text is None:
            data = decode_data_url(self.image_url.url, f"image {next(image_numbers)}")
            return Image(data, Detail(self.image_url.detail))
        raise InvalidRequestError(f"a part of type {self.type} needs {self.type}, and only that")


class ChatMessage(Fields):
    # Agent frameworks name every speaker, and the supported models' templates print no names. The
    # SDKs put the other two on the messages that they return, which users then send back.
    harmless = frozenset({"name", "annotations", "parsed"})
    switched_off: ClassVar[Mapping[str, tuple[object, ...]]] = {"tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[ContentPart], Field(fail_fast=True), BeforeValidator(_wrap_text)]

    def message(self, image_numbers: Iterator[int]) -> Message:
        parts = tuple(part.part(image_numbers) for part in self.content)
        return Message("system" if self.role == "developer" else self.role, parts)


def _count_first(messages: Any) -> Any:
    """Refuse too many messages or parts before an object is built for each."""
    if isinstance(messages, list):
        contents = (each.get("content") for each in messages if isinstance(each, dict))
        parts = sum(len(content) for content in contents if isinstance(content, list))
        check_limit("the conversation", len(messages), "messages", limits.MAX_MESSAGES)
        check_limit("the conversation", parts, "parts", limits.MAX_PARTS)
    return messages


class ChatBody(Options):
    harmless = Options.harmless | {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
    }
    switched_off: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Options.switched_off,
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "store": (False,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "verbosity": ("medium",),
    }

    messages: Annotated[list[ChatMessage], Field(fail_fast=True), BeforeValidator(_count_first)]
    logprobs: bool = False
    top_logprobs: int = 0

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise BadFieldError("top_logprobs", "top_logprobs needs logprobs to be true")
        image_numbers = itertools.count(1)
        chat = Chat(tuple(message.message(image_numbers) for message in self.messages))
        return self._requests([chat], self.top_logprobs if self.logprobs else None)


class ChatShape:
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk(self, text: str, logprobs: Sequence[PositionLogprobs]) -> Json:
        return {"delta": {"content": text} if text or logprobs else {}, **_logprobs(logprobs)}

    def whole(self, text: str, logprobs: Sequence[PositionLogprobs]) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None}
        return {"message": message, **_logprobs(logprobs)}


def _logprobs(positions: Sequence[PositionLogprobs]) -> Json:
    content = [{**_token(p.chosen), "top_logprobs": list(map(_token, p.top))} for p in positions]
    return {"logprobs": {"content": content, "refusal": None} if content else None}


def _token(token: TokenLogprob) -> Json:
    return {
        "token": token.piece.decode(errors="backslashreplace"),
        "logprob": json_logprob(token),
        "bytes": list(token.piece),
    }
