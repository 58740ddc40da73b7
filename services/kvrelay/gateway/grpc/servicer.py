"""The public gRPC service, on the gateway's request path."""

import asyncio
import traceback
from dataclasses import asdict
from importlib.metadata import version
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, KvrelayError
from kvrelay.gateway.gateway import Gateway
from kvrelay.output.events import Delta, PositionLogprobs, Summary
from kvrelay.rpc.calls import Calls, Context, Send
from kvrelay.rpc.errors import DeadlineError
from kvrelay.rpc.public_messages import (
    finish_reason_to_proto,
    input_from_proto,
    request_from_proto,
)
from kvrelay.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]
_UPLOAD_SECONDS = 120

M = TypeVar("M", bound=Message)


class InferenceServicer:
    def __init__(self, gateway: Gateway, calls: Calls) -> None:
        self._gateway = gateway
        self._calls = calls
        self._model_info = _describe_model(gateway)

    def add_to(self, server: grpc.aio.Server) -> None:
        """Register the methods as taking streams, which on the wire is all the same.

        They then read their request themselves. gRPC would read it even in an overload, and report
        a malformed one as a fault of the server.
        """
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        handlers: dict[str, grpc.RpcMethodHandler[bytes, Message]] = {
            method.name: (stream if method.server_streaming else unary)(
                getattr(self, method.name), response_serializer=_serialize
            )
            for method in SERVICE.methods
        }
        generic = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
        server.add_generic_rpc_handlers([generic])

    async def Generate(self, _: object, context: Context) -> None:
        async with self._calls.stream(context) as send:
            try:
                await self._answer(context, send)
            except (KvrelayError, asyncio.CancelledError) as error:
                # The status waits for as long as the client does not read. The images must not.
                _release_frames(error)
                raise

    async def Tokenize(self, _: object, context: Context) -> pb.TokenizeResponse:
        async with self._calls.unary(context):
            input = input_from_proto(await self._read(pb.TokenizeRequest, context))
            return pb.TokenizeResponse(token_ids=await self._gateway.tokenize(input))

    async def GetModelInfo(self, _: object, context: Context) -> pb.GetModelInfoResponse:
        return self._model_info

    async def GetClusterStatus(self, _: object, context: Context) -> pb.GetClusterStatusResponse:
        async with self._calls.unary(context):
            await self._gateway.fleet.poll()
            return pb.GetClusterStatusResponse(workers=self._gateway.fleet.describe())

    async def _answer(self, context: Context, send: Send) -> None:
        request = request_from_proto(await self._read(pb.GenerateRequest, context))
        async with self._gateway.generate(request, context.time_remaining()) as answer:
            async for event in answer:
                await send(_delta(event) if isinstance(event, Delta) else _summary(event))

    async def _read(self, kind: type[M], context: Context) -> M:
        try:
            with self._gateway.receiving():
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    data = await context.read()
            if not isinstance(data, bytes):
                raise InvalidRequestError("the call ended without a request")
            return kind.FromString(data)
        except TimeoutError:
            raise DeadlineError(f"the request took over {_UPLOAD_SECONDS} s to arrive") from None
        except DecodeError:
            raise InvalidRequestError(
                f"the request is not a well-formed {kind.__name__}, or holds text that is not UTF-8"
            ) from None


def _release_frames(error: BaseException | None) -> None:
    """Drop the local variables that the tracebacks of `error` and its causes keep alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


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
