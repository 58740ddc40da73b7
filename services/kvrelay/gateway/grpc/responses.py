"""An answer's events as the public API's messages."""

from dataclasses import asdict

from kvrelay.gateway.contexts import ContextPosition
from kvrelay.gateway.resume import ResumePoint
from kvrelay.output.events import Delta, PositionLogprobs, Summary
from kvrelay.rpc.public_messages import finish_reason_to_proto
from kvrelay.v1 import inference_pb2 as pb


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


def summary_response(summary: Summary, kept: ContextPosition | None = None) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        summary=pb.Summary(
            finish_reason=finish_reason_to_proto(summary.finish_reason),
            usage=pb.Usage(**asdict(summary.usage)),
            stats=pb.GenerateStats(**asdict(summary.stats)),
            seed=summary.seed,
            request_id=summary.request_id,
            tool_calls=[pb.ToolCall(**asdict(call)) for call in summary.tool_calls],
            stop_string=summary.stop_string,
            context=pb.ContextPosition(**kept._asdict()) if kept else None,
        )
    )


def _point_message(point: ResumePoint) -> pb.ResumePoint:
    fields = asdict(point)
    fields["finish_reason"] = finish_reason_to_proto(point.finish_reason)
    return pb.ResumePoint(**fields)
