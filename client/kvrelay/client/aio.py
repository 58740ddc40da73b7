"""The asyncio client. It mirrors `Client`, whose docstrings apply."""

import os
from collections.abc import Sequence
from typing import Any, Self, Unpack

import grpc

from kvrelay.client.aio_context import AsyncContext
from kvrelay.client.aio_stream import AsyncStream, reply
from kvrelay.client.answers import Answer, ModelInfo, Scores, Worker
from kvrelay.client.connection import DEFAULT_RESUME_WAIT, DEFAULT_TARGET, Connection
from kvrelay.client.errors import from_rpc_error
from kvrelay.client.patience import Patience
from kvrelay.client.plain import MessageSource
from kvrelay.client.requests import (
    ContextOptions,
    GenerateOptions,
    Prompt,
    PromptOptions,
    ScoreOptions,
    detokenize_request,
    generate_request,
    score_request,
    tokenize_request,
)
from kvrelay.client.resuming import Resumer
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub


class AsyncClient:
    """A connection to one gateway. Make it inside the event loop that uses it."""

    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_cert: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        resume_wait: float = DEFAULT_RESUME_WAIT,
    ) -> None:
        self._connection = Connection(target, api_key, tls, ca_cert, timeout, resume_wait)
        credentials, options = self._connection.credentials(), self._connection.channel_options()
        if credentials is None:
            self._channel = grpc.aio.insecure_channel(target, options)
        else:
            self._channel = grpc.aio.secure_channel(target, credentials, options)
        self._stub = InferenceServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._connection.closed.set()
        await self._channel.close()

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Answer:
        async with self.stream(prompt, timeout=timeout, **options) as stream:
            async for _ in stream:
                pass
            return stream.answer

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> AsyncStream:
        request, patience = generate_request(prompt, options), Patience(self._connection, timeout)
        resumer = Resumer(self._stub.Generate, request, patience)
        return AsyncStream(resumer)

    def context(
        self,
        prompt: Prompt = "",
        *,
        timeout: float | None = None,
        **options: Unpack[ContextOptions],
    ) -> AsyncContext:
        return AsyncContext(self._stub, self._connection, prompt, timeout, options)

    async def tokenize(
        self,
        prompt: str | Sequence[MessageSource],
        *,
        timeout: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> tuple[int, ...]:
        request = tokenize_request(prompt, options)
        return tuple((await self._ask(self._stub.Tokenize, request, timeout)).token_ids)

    async def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> str:
        request = detokenize_request(token_ids, skip_special_tokens)
        return str((await self._ask(self._stub.Detokenize, request, timeout)).text)

    async def score(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Scores:
        request = score_request(prompt, options)
        return Scores.from_proto(await self._ask(self._stub.Score, request, timeout))

    async def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        info = await self._ask(self._stub.GetModelInfo, pb.GetModelInfoRequest(), timeout)
        return ModelInfo.from_proto(info)

    async def status(self, *, timeout: float | None = None) -> list[Worker]:
        status = await self._ask(self._stub.GetClusterStatus, pb.GetClusterStatusRequest(), timeout)
        return [Worker.from_proto(worker) for worker in status.workers]

    async def _ask(self, method: Any, request: object, timeout: float | None) -> Any:
        call = method(request, **self._connection.call_options(timeout))
        try:
            return await reply(call)
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._connection.target) from None
