"""The public gRPC service, on the gateway's request path."""

from dataclasses import asdict
from importlib.metadata import version

from kvrelay.core import limits
from kvrelay.gateway.events import Delta, PositionLogprobs, Summary
from kvrelay.gateway.gateway import Gateway
from kvrelay.rpc.calls import Calls, Context
from kvrelay.rpc.public_messages import (
    finish_reason_to_proto,
    input_from_proto,
    request_from_proto,
)
from kvrelay.v1 import inference_pb2 as pb


class InferenceServicer:
    def __init__(self, gateway: Gateway, calls: Calls) -> None:
        self._gateway = gateway
        self._calls = calls
        self._model_info = _describe_model(gateway)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        async with (
            self._calls.stream(context) as send,
            self._gateway.generate(request_from_proto(request), context.time_remaining()) as answer,
        ):
            async for event in answer:
                await send(_delta(event) if isinstance(event, Delta) else _summary(event))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._calls.unary(context):
            token_ids = await self._gateway.tokenize(input_from_proto(request))
            return pb.TokenizeResponse(token_ids=token_ids)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        return self._model_info

    async def GetClusterStatus(
        self, request: pb.GetClusterStatusRequest, context: Context
    ) -> pb.GetClusterStatusResponse:
        async with self._calls.unary(context):
            await self._gateway.fleet.poll()
            return pb.GetClusterStatusResponse(workers=self._gateway.fleet.describe())


def _describe_model(gateway: Gateway) -> pb.GetModelInfoResponse:
    bundle = gateway.bundle
    return pb.GetModelInfoResponse(
        model=bundle.model,
        family=bundle.config.family,
        backend=bundle.fingerprint.backend,
        quantization=bundle.fingerprint.quantization,
        context_length=bundle.config.text.context,
        vocab_size=bundle.config.text.vocab_size,
        accepts_images=gateway.prompter.accepts_images,
        eos_token_ids=sorted(gateway.prompter.tokenizer.eos_ids),
        fingerprint=bundle.fingerprint.digest,
        version=version("kvrelay"),
        limits=limits.by_name(),
    )


def _delta(delta: Delta) -> pb.GenerateResponse:
    logprobs = [_logprobs(position) for position in delta.logprobs]
    return pb.GenerateResponse(
        delta=pb.Delta(text=delta.text, token_ids=delta.token_ids, logprobs=logprobs)
    )


def _logprobs(position: PositionLogprobs) -> pb.PositionLogprobs:
    chosen, *top = (pb.TokenLogprob(**t._asdict()) for t in (position.chosen, *position.top))
    return pb.PositionLogprobs(chosen=chosen, top=top)


def _summary(summary: Summary) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        summary=pb.Summary(
            finish_reason=finish_reason_to_proto(summary.finish_reason),
            usage=pb.Usage(**asdict(summary.usage)),
            stats=pb.GenerateStats(**asdict(summary.stats)),
            seed=summary.seed,
            request_id=summary.request_id,
        )
    )
