"""Keeps what another gateway needs to go on with an answer."""

import secrets
from collections.abc import Callable
from typing import Any

import grpc

from kvrelay.client.patience import Patience
from kvrelay.v1 import inference_pb2 as pb

MAX_REBUILDS = 5  # with no token in between


class Resumer:
    """Makes each Generate call of one answer. `generate` is the stub's method, of either kind."""

    def __init__(
        self,
        generate: Callable[..., Any],
        request: pb.GenerateRequest,
        patience: Patience,
    ) -> None:
        self.request = request
        self.patience = patience
        self._generate = generate
        # One name for all of its calls, in every log.
        self._name = ("x-request-id", secrets.token_hex(8))
        self._point: pb.ResumePoint | None = None
        self._token_ids: list[int] = []
        self._rebuilds = 0

    def call(self) -> Any:
        request = self.request
        if self._point is not None:
            request = pb.GenerateRequest()
            request.CopyFrom(self.request)
            request.resume.CopyFrom(self._point)
            request.resume.token_ids.extend(self._token_ids)
        return self._generate(request, **self.patience.next_call(self._name))

    def note(self, delta: pb.Delta) -> None:
        self.patience.note_progress()
        self._rebuilds = 0
        self._token_ids += delta.token_ids
        if delta.HasField("resume"):
            self._point = delta.resume

    def should_rebuild(self, failure: grpc.RpcError | None) -> bool:
        """Whether the call failed for the loss of its context, which is worth building again."""
        is_lost = failure is not None and failure.code() is grpc.StatusCode.NOT_FOUND
        self._rebuilds += is_lost
        return is_lost and self.request.HasField("context") and self._rebuilds <= MAX_REBUILDS
