"""Converts the public gRPC messages to core types and back.

An invalid message raises InvalidRequestError. So does an unknown field or enum value: protobuf
would skip it, but it might have changed the answer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal, TypeVar, cast

from google.protobuf.message import Message as ProtoMessage
from google.protobuf.unknown_fields import UnknownFieldSet

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import FinishReason, Logprobs
from kvrelay.core.receipt import Receipt
from kvrelay.core.request import (
    Chat,
    Detail,
    Effort,
    Image,
    Message,
    Request,
    Role,
    Tool,
    ToolCall,
    ToolChoice,
)
from kvrelay.core.sampling import DEFAULTABLE, Constraint, Sampling
from kvrelay.core.validation import check_limit
from kvrelay.prompt.chat.variables import parse_variables
from kvrelay.prompt.contexts import Addition
from kvrelay.prompt.inputs import parts_of
from kvrelay.v1 import inference_pb2 as pb

_DETAIL_NUMBERS = {
    Detail.AUTO: pb.IMAGE_DETAIL_AUTO,
    Detail.LOW: pb.IMAGE_DETAIL_LOW,
    Detail.HIGH: pb.IMAGE_DETAIL_HIGH,
}
_DETAILS = {pb.IMAGE_DETAIL_UNSPECIFIED: Detail.AUTO} | {
    number: detail for detail, number in _DETAIL_NUMBERS.items()
}
ROLES: dict[pb.Role.ValueType, Role] = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}
_TOOL_MODES: dict[pb.ToolMode.ValueType, Literal["auto", "none", "required"]] = {
    pb.TOOL_MODE_UNSPECIFIED: "auto",
    pb.TOOL_MODE_AUTO: "auto",
    pb.TOOL_MODE_NONE: "none",
    pb.TOOL_MODE_REQUIRED: "required",
}
_FINISH_NUMBERS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    FinishReason.STOP: pb.FINISH_REASON_STOP,
    FinishReason.LENGTH: pb.FINISH_REASON_LENGTH,
    FinishReason.TOOL_CALLS: pb.FINISH_REASON_TOOL_CALLS,
}
_FINISH_REASONS = {number: reason for reason, number in _FINISH_NUMBERS.items()}
Continuing = pb.GenerateRequest | pb.PrefillContextRequest
_BESIDE_INPUT: tuple[Literal["parts", "context"], ...] = ("parts", "context")


def request_from_proto(request: pb.GenerateRequest) -> Request:
    """Convert a request. With raw `parts` or only a context, see `addition_from_proto`."""
    check_limit(
        "the request", len(request.stop_token_ids), "stop_token_ids", limits.MAX_STOP_TOKEN_IDS
    )
    has_constraint = request.HasField("constraint")
    return Request(
        input=input_from_proto(request),
        sampling=sampling_from_proto(request.sampling),
        max_tokens=request.max_tokens if request.HasField("max_tokens") else None,
        stop=tuple(request.stop),
        ignore_eos=request.ignore_eos,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        constraint=constraint_from_proto(request.constraint) if has_constraint else None,
        cache_salt=request.cache_salt,
        stop_token_ids=tuple(request.stop_token_ids),
        cache_prompt=request.cache_prompt or not request.HasField("cache_prompt"),
        unset=DEFAULTABLE - {field.name for field, _ in request.sampling.ListFields()},
        tool_choice=_tool_choice_from_proto(request.tool_choice),
        reasoning_budget=request.reasoning_budget if request.HasField("reasoning_budget") else None,
        inline_reasoning=request.inline_reasoning,
        prediction=request.prediction,
        receipt=Receipt.parse(request.receipt) if request.receipt else None,
    )


def input_from_proto(
    request: Continuing | pb.ScoreRequest | pb.TokenizeRequest,
) -> Chat | str | tuple[int, ...]:
    """The prompt. Also refuses unknown fields anywhere in the request."""
    _require_walkable(request.chat)
    if isinstance(request, Continuing):
        check_limit("the request", len(request.parts.parts), "parts", limits.MAX_PARTS)
    refuse_unknown_fields(request)
    if request.HasField("text"):
        return request.text
    if request.HasField("chat"):
        return chat_from_proto(request.chat)
    if not isinstance(request, pb.TokenizeRequest) and request.HasField("token_ids"):
        return token_ids_from_proto(request.token_ids.ids)
    if isinstance(request, Continuing) and any(map(request.HasField, _BESIDE_INPUT)):
        return ()
    raise InvalidRequestError("the request has no prompt")


def addition_from_proto(request: Continuing, input: Chat | str | tuple[int, ...]) -> Addition:
    """What the request appends to a context. `input` is the result of `input_from_proto`."""
    if isinstance(input, Chat):
        return input
    return [input] if input else parts_of(map(_part_from_proto, request.parts.parts))


def token_ids_from_proto(ids: Sequence[int]) -> tuple[int, ...]:
    check_limit("the request", len(ids), "token ids", limits.MAX_PROMPT_CHARACTERS)
    return tuple(ids)


def image_from_proto(image: pb.Image) -> Image:
    return Image(image.data, known(_DETAILS, image.detail, "an image's detail"))


def image_to_proto(image: Image) -> pb.Image:
    return pb.Image(data=image.data, detail=_DETAIL_NUMBERS[image.detail])


def tool_from_proto(tool: pb.Tool) -> Tool:
    return Tool(tool.name, tool.description, tool.parameters, tool.strict)


def sampling_from_proto(params: pb.SamplingParams) -> Sampling:
    check_limit(
        "the request", len(params.logit_bias), "logit_bias entries", limits.MAX_LOGIT_BIASES
    )
    # Both types use the same names, and a field that is not set keeps Sampling's default.
    given: dict[str, Any] = {field.name: value for field, value in params.ListFields()}
    given["logit_bias"] = dict(params.logit_bias)
    return Sampling(**given)


def sampling_to_proto(sampling: Sampling) -> pb.SamplingParams:
    # Any top_k past the vocabulary keeps every token, and HTTP allows larger ones than uint32.
    values = {each.name: getattr(sampling, each.name) for each in fields(Sampling)}
    values["top_k"] = min(sampling.top_k, 2**32 - 1)
    return pb.SamplingParams(**values)


def constraint_from_proto(constraint: pb.Constraint) -> Constraint:
    match constraint.WhichOneof("kind"):
        case "json_schema":
            return Constraint("json_schema", (constraint.json_schema,))
        case "regex":
            return Constraint("regex", (constraint.regex,))
        case "choices":
            return Constraint("choices", tuple(constraint.choices.options))
    raise InvalidRequestError("the constraint has no json_schema, regex or choices")


def constraint_to_proto(constraint: Constraint) -> pb.Constraint:
    if constraint.kind == "choices":
        return pb.Constraint(choices=pb.Choices(options=constraint.values))
    if constraint.kind == "regex":
        return pb.Constraint(regex=constraint.values[0])
    return pb.Constraint(json_schema=constraint.values[0])


def finish_reason_to_proto(reason: FinishReason | None) -> pb.FinishReason.ValueType:
    return _FINISH_NUMBERS[reason]


def finish_reason_from_proto(number: pb.FinishReason.ValueType) -> FinishReason | None:
    return _FINISH_REASONS[number]


def logprobs_to_proto(token_id: int, logprobs: Logprobs) -> pb.PositionLogprobs:
    """Convert log probabilities without the tokens' bytes, which the gateway adds later."""
    chosen, *top = (
        pb.TokenLogprob(token_id=token, logprob=logprob)
        for token, logprob in ((token_id, logprobs.chosen), *logprobs.top)
    )
    return pb.PositionLogprobs(chosen=chosen, top=top)


def logprobs_from_proto(logprobs: pb.PositionLogprobs) -> Logprobs:
    top = tuple((entry.token_id, entry.logprob) for entry in logprobs.top)
    return Logprobs(logprobs.chosen.logprob, top)


def _tool_choice_from_proto(choice: pb.ToolChoice) -> ToolChoice:
    check_limit("the request", len(choice.names), "names in tool_choice", limits.MAX_TOOLS)
    mode = known(_TOOL_MODES, choice.mode, "tool_choice's mode")
    return ToolChoice(mode, tuple(choice.names), choice.parallel or not choice.HasField("parallel"))


def chat_from_proto(chat: pb.Chat) -> Chat:
    return Chat(
        tuple(map(_message_from_proto, chat.messages)),
        chat.continue_final_message,
        parse_variables(chat.chat_template_kwargs),
        tuple(map(tool_from_proto, chat.tools)),
        cast(Effort, chat.reasoning_effort) or None,  # checked with the rest of the chat
    )


def _message_from_proto(message: pb.Message) -> Message:
    role = known(ROLES, message.role, "a message's role")
    parts = tuple(_part_from_proto(part) for part in message.parts)
    calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in message.tool_calls)
    return Message(role, parts, message.reasoning, calls, message.tool_call_id)


def _part_from_proto(part: pb.Part) -> str | Image:
    if part.HasField("text"):
        return part.text
    if part.HasField("image"):
        return image_from_proto(part.image)
    raise InvalidRequestError("a message has a part with neither text nor an image")


def _require_walkable(chat: pb.Chat) -> None:
    """Check the counts first. A few megabytes can hold millions of messages, or seconds of work."""
    check_limit("the request", len(chat.messages), "messages", limits.MAX_MESSAGES)
    parts = sum(len(message.parts) for message in chat.messages)
    check_limit("the request", parts, "message parts", limits.MAX_PARTS)
    check_limit("the request", len(chat.tools), "tools", limits.MAX_TOOLS)
    calls = sum(len(message.tool_calls) for message in chat.messages)
    check_limit("the request", calls, "tool calls", limits.MAX_HISTORY_TOOL_CALLS)


Number = TypeVar("Number", bound=int)
Value = TypeVar("Value")


def refuse_unknown_fields(message: ProtoMessage) -> None:
    """Raise InvalidRequestError if `message` has a field, at any depth, that this release lacks."""
    if len(unknown := UnknownFieldSet(message)):
        raise InvalidRequestError(
            f"{message.DESCRIPTOR.name} has field number {unknown[0].field_number}, "
            "which this release does not support"
        )
    # Not ListFields, which would copy every image.
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            continue
        if field.is_repeated:
            for item in getattr(message, field.name):
                refuse_unknown_fields(item)
        elif message.HasField(field.name):
            refuse_unknown_fields(getattr(message, field.name))


def known(values: Mapping[Number, Value], number: Number, name: str) -> Value:
    """Look up an enum's number in `values`. Raises InvalidRequestError if it is not there."""
    if number not in values:
        cause = f"has the unknown value {number}" if number else "is not set"
        raise InvalidRequestError(f"{name} {cause}")
    return values[number]
