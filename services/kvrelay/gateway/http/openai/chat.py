"""/v1/chat/completions: its request, and the shape of its choices."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Chat, Detail, Image, Message, Request
from kvrelay.gateway.http.data_urls import decode_data_url
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, SwitchedOff
from kvrelay.gateway.http.openai.options import Options
from kvrelay.gateway.http.openai.replies import Json, json_logprob
from kvrelay.output.events import Delta, PositionLogprobs, Summary, TokenLogprob
from kvrelay.prompt.chat.variables import check_variables
from kvrelay.prompt.checks import check_limit

# The types of part that hold text, each with the field that has it.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def _wrap_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _wrap_text(value: Any) -> Any:
    return {"type": "text", "text": value} if isinstance(value, str) else value


def _wrap_part(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def image(self, number: int) -> Image:
        detail = Detail.HIGH if self.detail == "original" else Detail(self.detail)
        return Image(decode_data_url(self.url, f"image {number}"), detail)


class ContentPart(Fields):
    harmless = frozenset({"cache_control", "prompt_cache_breakpoint", "uuid"})
    lacking = frozenset({"audio_url", "file", "image_embeds", "input_audio", "video_url"})

    type: Literal["text", "image_url", "input_text", "output_text", "refusal"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(_wrap_url)] = None

    @classmethod
    def takes_notes(cls, given: Mapping[str, Any]) -> bool:
        """Beside an image, an unknown field may well say how to resize it."""
        return given.get("type") != "image_url"

    def part(self, image_numbers: Iterator[int]) -> str | Image:
        name = _TEXT_FIELDS.get(self.type, self.type)
        # Clients in typed languages send the other kinds' fields too, empty.
        others = self.model_fields_set - {"type", name}
        if getattr(self, name) is None or any(getattr(self, other) for other in others):
            raise InvalidRequestError(f"a part of type {self.type} needs {name}, and only that")
        return self.image_url.image(next(image_numbers)) if self.image_url else getattr(self, name)


Part = Annotated[ContentPart, BeforeValidator(_wrap_text)]


class ChatMessage(Fields):
    # Agent frameworks name every speaker, and the supported models' templates print no names. The
    # SDKs put the other two on the messages that they return, which users then send back.
    harmless = frozenset({"name", "annotations", "parsed"})
    # No notes, these: elsewhere they reach the model. The last two ask to continue the message.
    switched_off: ClassVar[SwitchedOff] = {
        "images": ([],),
        "tool_calls": ([],),
        "tools": ([],),
        "partial": (False,),
        "prefix": (False,),
    }
    lacking = frozenset({"audio", "function_call"})

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_wrap_part)] = Field(
        default_factory=list
    )
    # What the assistant said, when it declined.
    refusal: str = ""

    @classmethod
    def takes_notes(cls, given: Mapping[str, Any]) -> bool:
        return True

    @model_validator(mode="after")
    def _only_an_assistant_may_be_silent(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"content is required in a {self.role} message")
        return self

    def message(self, image_numbers: Iterator[int]) -> Message:
        parts = tuple(part.part(image_numbers) for part in self.content)
        parts += (self.refusal,) if self.refusal else ()
        return Message("system" if self.role == "developer" else self.role, parts)


def _count_first(messages: Any) -> Any:
    """Refuse too many messages or parts before an object is built for each."""
    if isinstance(messages, list):
        contents = (each.get("content") for each in messages if isinstance(each, dict))
        parts = sum(len(content) for content in contents if isinstance(content, list))
        check_limit("the conversation", len(messages), "messages", limits.MAX_MESSAGES)
        check_limit("the conversation", parts, "parts", limits.MAX_PARTS)
    return messages


def _measure_first(variables: Any) -> Any:
    if isinstance(variables, dict):
        check_variables(variables)
    return variables


class ChatBody(Options):
    harmless = Options.harmless | {"parallel_tool_calls", "parse_tool_calls", "prediction"}
    switched_off: ClassVar[SwitchedOff] = {
        **Options.switched_off,
        "add_special_tokens": (False,),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "include_reasoning": (True,),
        "media_io_kwargs": ({},),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "reasoning_format": ("none", "auto"),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "verbosity": ("medium",),
    }
    lacking = Options.lacking | {"audio", "chat_template", "moderation", "web_search_options"}

    messages: Annotated[list[ChatMessage], Field(fail_fast=True), BeforeValidator(_count_first)]
    logprobs: bool = False
    top_logprobs: int = 0
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_measure_first)] = Field(
        default_factory=dict
    )

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise BadFieldError("top_logprobs", "top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise BadFieldError(
                "add_generation_prompt",
                "add_generation_prompt must be the opposite of continue_final_message, or left out",
            )
        self._check_answer_count(1)
        image_numbers = itertools.count(1)
        messages = tuple(message.message(image_numbers) for message in self.messages)
        chat = Chat(messages, self.continue_final_message, self.chat_template_kwargs)
        return self._requests([chat], self.top_logprobs if self.logprobs else None)


class ChatShape:
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk(self, delta: Delta) -> Json:
        text, logprobs = delta.text, delta.logprobs
        return {"delta": {"content": text} if text or logprobs else {}, **_logprobs(logprobs)}

    def whole(self, answer: Delta, summary: Summary) -> Json:
        text, logprobs = answer.text, answer.logprobs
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
