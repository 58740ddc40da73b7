"""What the public gRPC service has for every kind of model."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from operator import methodcaller
from typing import Generic, TypeVar

import grpc
from google.protobuf.message import Message

from kvrelay.core import limits
from kvrelay.core.encoder_config import Task
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.version import VERSION
from kvrelay.gateway.base import BaseGateway
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.offload import Parsers
from kvrelay.rpc.calls import CallTracker, Context, authorization_of, caller_scope
from kvrelay.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]

T = TypeVar("T")
G = TypeVar("G", bound=BaseGateway)

# Of the methods that not every model has. Those that are not listed are for generating.
_TASKS = {"Embed": Task.EMBED, "Rerank": Task.RERANK}


class InferenceServicer(Generic[G]):
    """A subclass adds the methods for its kind of model. The others say which those are."""

    def __init__(self, gateway: G, calls: CallTracker, keys: ApiKeys, parsers: Parsers) -> None:
        self._gateway = gateway
        self._keys = keys
        self._calls = calls
        self._parsers = parsers
        self._model_info = _describe_model(gateway)

    def add_to(self, server: grpc.aio.Server) -> None:
        """Register every method as client-streaming, which looks the same on the wire.

        Each handler then reads its own request. gRPC would read it even under overload, and would
        report a malformed one as the server's fault.
        """
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        serialize = methodcaller("SerializeToString")
        handlers: dict[str, grpc.RpcMethodHandler[bytes, Message]] = {
            method.name: (stream if method.server_streaming else unary)(
                getattr(self, method.name, None) or partial(self._refuse, method.name),
                response_serializer=serialize,
            )
            for method in SERVICE.methods
        }
        generic = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
        server.add_generic_rpc_handlers([generic])

    async def GetModelInfo(self, _: object, context: Context) -> pb.GetModelInfoResponse:
        self._model_info.context_length = self._gateway.context
        return self._model_info

    async def GetClusterStatus(self, _: object, context: Context) -> pb.GetClusterStatusResponse:
        async with self._calls.unary(context):
            await self._gateway.fleet.poll()
            return pb.GetClusterStatusResponse(workers=self._gateway.fleet.describe())

    async def _refuse(self, method: str, _: object, context: Context) -> None:
        async with self._unary(context, method):
            with self._gateway.metrics.counting_failure():
                self._gateway.bundle.config.task.require(_TASKS.get(method, Task.GENERATE))

    @asynccontextmanager
    async def _unary(self, context: Context, method: str) -> AsyncIterator[None]:
        async with self._calls.unary(context, method):
            with self._as_caller(context):
                yield

    def _as_caller(self, context: Context) -> AbstractContextManager[None]:
        key = self._keys.holder(authorization_of(context.invocation_metadata()))
        assert key is not None, "the server's CallCheck lets no stranger get this far"
        return caller_scope(context.peer(), key)

    async def _read(self, parse: Callable[[bytes], T], context: Context) -> T:
        async with self._gateway.admission.upload():
            data = await context.read()
        if not isinstance(data, bytes):
            raise InvalidRequestError("the call ended without a request")
        with self._gateway.admission.place(0):
            return await self._parsers.parse(len(data), partial(parse, data))


def _describe_model(gateway: BaseGateway) -> pb.GetModelInfoResponse:
    bundle = gateway.bundle
    return pb.GetModelInfoResponse(
        model=gateway.model_name,
        family=bundle.config.family,
        backend=bundle.fingerprint.backend,
        quantization=bundle.fingerprint.quantization,
        bundle_context_length=bundle.config.text.context,
        vocab_size=bundle.config.text.vocab_size,
        fingerprint=bundle.fingerprint.digest,
        version=VERSION,
        task=bundle.config.task,
        limits=limits.by_name(),
    )
