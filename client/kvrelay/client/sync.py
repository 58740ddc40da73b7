"""The blocking client."""

import os
from collections.abc import Sequence
from typing import Any, Self, Unpack

import grpc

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
from kvrelay.client.sync_context import Context
from kvrelay.client.sync_stream import Stream
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub


class Client:
    """A connection to one gateway, made on first use. Threads can share it.

    `timeout` is the default for each call, in seconds, and covers the whole of a stream.
    `tls` trusts the usual certificate authorities; `ca_cert` names a PEM file to trust instead.
    A stream whose gateway is lost tries to go on for `resume_wait` seconds, within its timeout.
    """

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
            self._channel = grpc.insecure_channel(target, options)
        else:
            self._channel = grpc.secure_channel(target, credentials, options)
        self._stub = InferenceServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, which cancels the calls still open."""
        self._connection.closed.set()
        self._channel.close()

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Answer:
        """Wait for the whole answer to a question, a conversation or token ids."""
        with self.stream(prompt, timeout=timeout, **options) as stream:
            for _ in stream:
                pass
            return stream.answer

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Stream:
        """Start an answer. The gateway's refusals are raised by the first read."""
        request, patience = generate_request(prompt, options), Patience(self._connection, timeout)
        resumer = Resumer(self._stub.Generate, request, patience)
        return Stream(resumer)

    def context(
        self,
        prompt: Prompt = "",
        *,
        timeout: float | None = None,
        **options: Unpack[ContextOptions],
    ) -> Context:
        """Compute a prompt once, for many answers to start from. Use it in a `with` block."""
        return Context(self._stub, self._connection, prompt, timeout, options)

    def tokenize(
        self,
        prompt: str | Sequence[MessageSource],
        *,
        timeout: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> tuple[int, ...]:
        """The token ids that `generate` would use as the prompt."""
        request = tokenize_request(prompt, options)
        return tuple(self._ask(self._stub.Tokenize, request, timeout).token_ids)

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool = False,
        timeout: float | None = None,
    ) -> str:
        """The text of token ids. Bytes that make no whole character become U+FFFD."""
        request = detokenize_request(token_ids, skip_special_tokens)
        return str(self._ask(self._stub.Detokenize, request, timeout).text)

    def score(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> Scores:
        """How likely each token of the prompt is, given those before it."""
        request = score_request(prompt, options)
        return Scores.from_proto(self._ask(self._stub.Score, request, timeout))

    def model_info(self, *, timeout: float | None = None) -> ModelInfo:
        info = self._ask(self._stub.GetModelInfo, pb.GetModelInfoRequest(), timeout)
        return ModelInfo.from_proto(info)

    def status(self, *, timeout: float | None = None) -> list[Worker]:
        """The workers that this gateway knows: prefill, then decode."""
        status = self._ask(self._stub.GetClusterStatus, pb.GetClusterStatusRequest(), timeout)
        return [Worker.from_proto(worker) for worker in status.workers]

    def _ask(self, method: Any, request: object, timeout: float | None) -> Any:
        try:
            return method(request, **self._connection.call_options(timeout))
        except grpc.RpcError as error:
            raise from_rpc_error(error, self._connection.target) from None
