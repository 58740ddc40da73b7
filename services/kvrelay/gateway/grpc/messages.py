"""Parses the public gRPC requests from their bytes, and builds the response messages.

`parse_request` and the `_call` functions run in a child process for large requests.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import FinishReason
from kvrelay.core.request import Chat, Infill, Request, ToolChoice
from kvrelay.core.validation import check_limit
from kvrelay.gateway.account import Target
from kvrelay.gateway.answer import ResumePoint
from kvrelay.gateway.contexts import ContextPosition, Continuation
from kvrelay.gateway.fleet.storage import LeaseTerms
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.output.events import Delta, PositionLogprobs, Summary
from kvrelay.prompt.contexts import Step
from kvrelay.rpc.public_messages import (
    Continuing,
    addition_from_proto,
    finish_reason_to_proto,
    input_from_proto,
    known,
    refuse_unknown_fields,
    request_from_proto,
    token_ids_from_proto,
)
from kvrelay.v1 import inference_pb2 as pb

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_DEFAULT_LEASE_SECONDS = 600
_ENDINGS = {
    pb.FINISH_REASON_UNSPECIFIED: None,
    pb.FINISH_REASON_STOP: FinishReason.STOP,
    pb.FINISH_REASON_LENGTH: FinishReason.LENGTH,
}


@dataclass(frozen=True)
class GenerateCall:
    """A parsed Generate call. A `continuation` replaces the request's input.

    With `keep`, the prompt and the answer are stored as a new context.
    """

    request: Request
    continuation: Continuation | None
    keep: LeaseTerms | None
    resume: ResumePoint | None


def parse_request(kind: type[M], convert: Callable[[M], T], data: bytes) -> tuple[Target, T]:
    message = _parse_message(kind, data)
    target = Target(getattr(message, "model", ""), getattr(message, "priority", 0) > 0)
    return target, convert(message)


def parse_model_name(data: object) -> str:
    if not isinstance(data, bytes) or len(data) > limits.MAX_SMALL_REQUEST_BYTES:
        raise InvalidRequestError("the request is missing, or far too long for a model's name")
    return _parse_message(pb.GetModelInfoRequest, data).model


def generate_call(message: pb.GenerateRequest) -> GenerateCall:
    request, resume = request_from_proto(message), None
    if message.HasField("resume"):
        resume = _resume_point(message.resume)
        request = replace(request, sampling=replace(request.sampling, seed=resume.seed))
    keep = _terms(message.keep) if message.HasField("keep") else None
    assert not isinstance(request.input, Infill), "gRPC has no field for a suffix"
    is_plain = not (keep or message.HasField("context") or message.HasField("parts"))
    continuation = None if is_plain else _continuation(message, request.input)
    return GenerateCall(request, continuation, keep, resume)


def prefill_call(message: pb.PrefillContextRequest) -> tuple[Continuation, LeaseTerms]:
    """What the context is to hold, and its lease."""
    check_limit("the request", len(message.earlier), "earlier calls", limits.MAX_EARLIER_CALLS)
    steps = tuple(map(_step, message.earlier))
    continuation = _continuation(message, input_from_proto(message))
    continuation = replace(
        continuation, generated=token_ids_from_proto(message.generated_ids), steps=steps
    )
    return continuation, _terms(message.lease)


def release_call(message: pb.ReleaseContextRequest) -> str:
    refuse_unknown_fields(message)
    if not message.id:
        raise InvalidRequestError("the request names no context")
    return message.id


def detokenize_call(message: pb.DetokenizeRequest) -> tuple[tuple[int, ...], bool]:
    """The token ids, and whether to skip the special ones."""
    refuse_unknown_fields(message)
    return token_ids_from_proto(message.token_ids), message.skip_special_tokens


def score_call(message: pb.ScoreRequest) -> tuple[Request, int]:
    """A request for no tokens, and the position from which its prompt is scored."""
    request = Request(
        input_from_proto(message),
        max_tokens=0,
        logprobs=message.top_logprobs,
        cache_salt=message.cache_salt,
        tool_choice=ToolChoice("none"),  # so no tool's grammar is compiled
    )
    return request, message.start


def _step(call: pb.EarlierCall) -> Step:
    request = call.request
    if request.earlier:
        raise InvalidRequestError("an earlier call cannot have earlier calls of its own")
    start = request.context.position if request.context.HasField("position") else None
    addition = addition_from_proto(request, input_from_proto(request))
    return Step(addition, token_ids_from_proto(request.generated_ids), start, call.end)


def _continuation(message: Continuing, input: Chat | str | tuple[int, ...]) -> Continuation:
    context, after = message.context, None
    if message.HasField("context"):
        if not context.id:
            raise InvalidRequestError("the context has no id")
        after = ContextPosition(
            context.id, context.position if context.HasField("position") else None
        )
    return Continuation(addition_from_proto(message, input), after, message.cache_salt)


def _terms(lease: pb.Lease) -> LeaseTerms:
    if lease.seconds > limits.MAX_LEASE_SECONDS:
        raise InvalidRequestError(
            f"the lease is for {lease.seconds} seconds; the limit is {limits.MAX_LEASE_SECONDS}"
        )
    return LeaseTerms(lease.seconds or _DEFAULT_LEASE_SECONDS, lease.replaces)


def _resume_point(point: pb.ResumePoint) -> ResumePoint:
    ending = known(_ENDINGS, point.finish_reason, "the resume point's finish_reason")
    if ending and not point.token_ids:
        raise InvalidRequestError("the resume point has a finish_reason, and no token_ids")
    ids = token_ids_from_proto(point.token_ids)
    return ResumePoint(point.seed, ids, ending, point.digest, point.resumes, point.numerics)


def _parse_message(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(
            f"the request is not a well-formed {kind.__name__}, or holds text that is not UTF-8"
        ) from None


def delta_response(delta: Delta, point: ResumePoint | None) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        delta=pb.Delta(
            text=delta.text,
            token_ids=delta.token_ids,
            logprobs=[logprobs_message(position) for position in delta.logprobs],
            reasoning=delta.reasoning,
            tool_calls=[pb.ToolCallDelta(**call._asdict()) for call in delta.tool_calls],
            resume=_point_message(point) if point else None,
        )
    )


def logprobs_message(position: PositionLogprobs) -> pb.PositionLogprobs:
    chosen, *top = (pb.TokenLogprob(**t._asdict()) for t in (position.chosen, *position.top))
    return pb.PositionLogprobs(chosen=chosen, top=top)


def summary_response(
    summary: Summary, model: str, receipt: ReceiptWriter, kept: ContextPosition | None = None
) -> pb.GenerateResponse:
    fields = receipt.fields()
    return pb.GenerateResponse(
        summary=pb.Summary(
            finish_reason=finish_reason_to_proto(summary.finish_reason),
            usage=pb.Usage(**asdict(summary.usage)),
            stats=pb.GenerateStats(**asdict(summary.stats)),
            seed=summary.seed,
            model=model,
            request_id=summary.request_id,
            tool_calls=[pb.ToolCall(**asdict(call)) for call in summary.tool_calls],
            stop_string=summary.stop_string,
            context=pb.ContextPosition(**kept._asdict()) if kept else None,
            receipt=fields["receipt"],
            system_fingerprint=fields["system_fingerprint"],
        )
    )


def _point_message(point: ResumePoint) -> pb.ResumePoint:
    fields = asdict(point)
    fields["finish_reason"] = finish_reason_to_proto(point.finish_reason)
    return pb.ResumePoint(**fields)
