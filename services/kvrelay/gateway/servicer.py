"""The public gRPC service, on the gateway's request path."""

from dataclasses import asdict
from importlib.metadata import version
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.gateway.events import Delta, PositionLogprobs, Summary
from kvrelay.gateway.gateway import Gateway
from kvrelay.rpc.calls import Calls, Context
from kvrelay.rpc.public_messages import (
    finish_reason_to_proto,
    input_from_proto,
    request_from_proto,
)
from kvrelay.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]

M = TypeVar("M", bound=Message)


class InferenceServicer:
    def __init__(self, gateway: Gateway, calls: Calls) -> None:
        self._gateway = gateway
        self._calls = calls
        self._model_info = _describe_model(gateway)

    def add_to(self, server: grpc.aio.Server) -> None:
        """Unlike the generated function, this leaves the parsing to the methods.

        gRPC would report a malformed request as a fault of the server, with no cause.
        """
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        handlers: dict[str, grpc.RpcMethodHandler[bytes, Message]] = {
            method.name: (stream if method.server_streaming else unary)(
                getattr(self, method.name), response_serializer=_serialize
            )
            for method in SERVICE.methods
        }
        generic = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
        server.add_generic_rpc_handlers([generic])

    async def Generate(self, data: bytes, context: Context) -> None:
        async with self._calls.stream(context) as send:
            request = request_from_proto(_parse(pb.GenerateRequest, data))
            async with self._gateway.generate(request, context.time_remaining()) as answer:
                async for event in answer:
                    await send(_delta(event) if isinstance(event, Delta) else _summary(event))

    async def Tokenize(self, data: bytes, context: Context) -> pb.TokenizeResponse:
        async with self._calls.unary(context):
            input = input_from_proto(_parse(pb.TokenizeRequest, data))
            return pb.TokenizeResponse(token_ids=await self._gateway.tokenize(input))

    async def GetModelInfo(self, _: bytes, context: Context) -> pb.GetModelInfoResponse:
        return self._model_info

    async def GetClusterStatus(self, _: bytes, context: Context) -> pb.GetClusterStatusResponse:
        async with self._calls.unary(context):
            await self._gateway.fleet.poll()
            return pb.GetClusterStatusResponse(workers=self._gateway.fleet.describe())


def _parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(
            f"the request is not a well-formed {kind.__name__}, or holds text that is not UTF-8"
        ) from None


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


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
