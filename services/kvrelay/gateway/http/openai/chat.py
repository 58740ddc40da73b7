"""/v1/chat/completions: its request, and the shape of its choices."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Detail, Image, Message, Request
from kvrelay.core.tools import ToolCall
from kvrelay.gateway.http.data_urls import decode_data_url
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, OtherNames, SwitchedOff, entries_in
from kvrelay.gateway.http.json_text import Json
from kvrelay.gateway.http.messages import RESULT_NAMES, MessageFields, on_lines
from kvrelay.gateway.http.openai.chat_options import ChatOptions
from kvrelay.gateway.http.openai.replies import json_logprob
from kvrelay.gateway.http.openai.tools import ChatTool, ChatToolCall
from kvrelay.output.events import Delta, PositionLogprobs, Summary, TokenLogprob, ToolCallDelta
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


class ChatMessage(MessageFields):
    # Agent frameworks name every speaker, and the supported models' templates print no names. The
    # SDKs put the other two on the messages that they return, which users then send back.
    harmless = frozenset({"name", "annotations", "parsed"})
    other_names: ClassVar[OtherNames] = {"content": RESULT_NAMES}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_wrap_part)] = Field(
        default_factory=list
    )
    # What the assistant said, when it declined.
    refusal: str = ""
    # DeepSeek's and llama.cpp's name, and vLLM's. Whatever is no text there is a note.
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[ChatToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"content is required in a {self.role} message")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError(f"tool_calls belong in an assistant message, not a {self.role} one")
        return self

    def message(self, image_numbers: Iterator[int]) -> Message:
        parts = tuple(part.part(image_numbers) for part in self.content)
        parts += (self.refusal,) if self.refusal else ()
        if self.role == "assistant":
            given = self.reasoning_content, self.reasoning
            thought = next((each for each in given if each and isinstance(each, str)), "")
            return Message(self.role, parts, thought, tuple(c.call() for c in self.tool_calls))
        if self.role == "tool":
            return Message(self.role, on_lines(parts), tool_call_id=self.tool_call_id)
        return Message("system" if self.role == "developer" else self.role, parts)


def _count_first(messages: Any) -> Any:
    """Refuse too many messages, parts or calls before an object is built for each."""
    if isinstance(messages, list):
        check_limit("the conversation", len(messages), "messages", limits.MAX_MESSAGES)
        parts, calls = entries_in(messages, "content"), entries_in(messages, "tool_calls")
        check_limit("the conversation", parts, "parts", limits.MAX_PARTS)
        check_limit("the conversation", calls, "tool calls", limits.MAX_HISTORY_TOOL_CALLS)
    return messages


def _predicted_text(prediction: Any) -> str:
    """Its content is a string or text parts. Nothing in it can change an answer, or is refused."""
    content = prediction.get("content") if isinstance(prediction, dict) else prediction
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


class ChatBody(ChatOptions):
    harmless = ChatOptions.harmless | {"parse_tool_calls", "verbosity"}
    switched_off: ClassVar[SwitchedOff] = {
        **ChatOptions.switched_off,
        "add_special_tokens": (False,),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "media_io_kwargs": ({},),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
    }
    lacking = ChatOptions.lacking | {"audio", "web_search_options"}

    messages: Annotated[list[ChatMessage], Field(fail_fast=True), BeforeValidator(_count_first)]
    tools: list[ChatTool] = Field(default_factory=list, max_length=limits.MAX_TOOLS, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    prediction: Annotated[str, PlainValidator(_predicted_text)] = ""

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise BadFieldError("top_logprobs", "top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise BadFieldError(
                "add_generation_prompt",
                "add_generation_prompt must be the opposite of continue_final_message, or left out",
            )
        image_numbers = itertools.count(1)
        requests = self._chat_requests(
            (message.message(image_numbers) for message in self.messages),
            (tool.tool() for tool in self.tools),
            self.top_logprobs if self.logprobs else None,
        )
        return [replace(request, prediction=self.prediction) for request in requests]


class ChatShape:
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def chunk(self, delta: Delta) -> Json:
        fields = _thought(delta)
        if delta.text or (delta.logprobs and not delta.reasoning and not delta.tool_calls):
            fields["content"] = delta.text
        if delta.tool_calls:
            fields["tool_calls"] = list(map(_piece_of_call, delta.tool_calls))
        return {"delta": fields, **_logprobs(delta.logprobs)}

    def whole(self, answer: Delta, summary: Summary) -> Json:
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        calls = list(map(_call, summary.tool_calls))
        calling = {"content": answer.text or None, "tool_calls": calls} if calls else {}
        return {"message": message | _thought(answer) | calling, **_logprobs(answer.logprobs)}


def _thought(delta: Delta) -> Json:
    """Under both of its names, since many clients read only one."""
    names = ("reasoning_content", "reasoning") if delta.reasoning else ()
    return dict.fromkeys(names, delta.reasoning)


def _call(call: ToolCall | ToolCallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _piece_of_call(piece: ToolCallDelta) -> Json:
    fields = _call(piece) if piece.id else {"function": {"arguments": piece.arguments}}
    return {"index": piece.call_index, **fields}


def _logprobs(positions: Sequence[PositionLogprobs]) -> Json:
    content = [{**_token(p.chosen), "top_logprobs": list(map(_token, p.top))} for p in positions]
    return {"logprobs": {"content": content, "refusal": None} if content else None}


def _token(token: TokenLogprob) -> Json:
    return {
        "token": token.piece.decode(errors="backslashreplace"),
        "logprob": json_logprob(token),
        "bytes": list(token.piece),
    }
