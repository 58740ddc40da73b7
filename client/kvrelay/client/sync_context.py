"""The blocking client's context."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, Unpack

import grpc

from kvrelay.client.answers import Answer
from kvrelay.client.connection import Connection
from kvrelay.client.errors import ClientError, InvalidRequestError, NotFoundError
from kvrelay.client.patience import Patience
from kvrelay.client.requests import (
    ContextOptions,
    GenerateOptions,
    Prompt,
    PromptOptions,
)
from kvrelay.client.resuming import MAX_REBUILDS, Resumer
from kvrelay.client.snapshots import RELEASE_SECONDS, ContextState, Snapshot
from kvrelay.client.sync_stream import Stream
from kvrelay.v1 import inference_pb2 as pb


class Context(ContextState):
    """A prompt that is computed once. Leaving the `with` block releases it. Threads can share it.

    It keeps its inputs, and builds itself again if the cluster has lost it.
    """

    def __init__(
        self,
        stub: Any,
        connection: Connection,
        prompt: Prompt,
        timeout: float | None,
        options: ContextOptions,
    ) -> None:
        super().__init__(prompt, options)
        self._stub = stub
        self._connection = connection
        self._building = threading.Lock()
        self._current.take(
            self._prefill(self._current.steps[0].request, Patience(connection, timeout))
        )
        self._leased = self.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        self._released = True
        for id in list(self._held):
            self._release(id)

    def extend(
        self,
        prompt: Prompt = "",
        *,
        position: int | None = None,
        timeout: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> int:
        """Add to the context, at its end or in place of all after `position`. Returns its end."""
        before, request = self._current, self._step(prompt, position, options)
        after = before.followed_by(request)
        patience = Patience(self._connection, timeout, has_begun=True)
        try:
            request = after.steps[-1].after(before.id)
            request.lease.replaces = self._leased
            after.take(self._prefill(request, patience))
        except NotFoundError:
            self._rebuild(after, after.id, patience.time_left())
        self._become(after)
        return after.position

    def generate(
        self,
        prompt: Prompt = "",
        *,
        position: int | None = None,
        keep: bool = False,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Answer:
        """Answer the context and `prompt`. With `keep`, the context then ends with the answer."""
        with self.stream(prompt, position=position, keep=keep, timeout=timeout, **options) as it:
            for _ in it:
                pass
            return it.answer

    def stream(
        self,
        prompt: Prompt = "",
        *,
        position: int | None = None,
        keep: bool = False,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream:
        source = _Source(self, self._current)
        request = self._request(source.snapshot, prompt, position, keep, options)
        patience = Patience(self._connection, timeout, has_begun=True)
        resumer = Resumer(self._stub.Generate, request, patience)
        return Stream(resumer, source)

    def _rebuild(self, snapshot: Snapshot, lost: str, timeout: float | None) -> None:
        patience = Patience(self._connection, timeout, outwaits_workers=True)
        with self._building:
            for tries_left in reversed(range(MAX_REBUILDS)):
                try:
                    if snapshot.id == lost:  # or another thread has built it
                        snapshot.take(self._replay(snapshot, patience))
                        self._become(self._current)
                    return
                except NotFoundError:
                    if not tries_left:
                        raise

    def _replay(self, snapshot: Snapshot, patience: Patience) -> pb.ContextPosition:
        self._require_unreleased()
        first, *rest = snapshot.rebuilding()
        first.lease.replaces = self._leased if snapshot is self._current else ""
        built = self._prefill(first, patience)
        for request in rest:
            request.context.id = request.lease.replaces = built.id
            try:
                built = self._prefill(request, patience)
            finally:
                self._release(request.context.id)
        return built

    def _become(self, snapshot: Snapshot) -> None:
        self._current = snapshot
        if earlier := self._let_go():
            self._release(earlier)
        if self._released:
            self.release()

    def _prefill(self, request: pb.PrefillContextRequest, patience: Patience) -> pb.ContextPosition:
        built: pb.ContextPosition = _persist(self._stub.Prefill, request, patience).context
        self._held.add(built.id)
        return built

    def _release(self, id: str) -> None:
        with suppress(ClientError):
            patience = Patience(self._connection, RELEASE_SECONDS)
            _persist(self._stub.ReleaseContext, pb.ReleaseContextRequest(id=id), patience)
            self._held.discard(id)


@dataclass
class _Source:
    context: Context
    snapshot: Snapshot
    shorter: Snapshot | None = None  # built for this answer alone

    def rebuild(self, resumer: Resumer) -> None:
        named, time_left = resumer.request.context, resumer.patience.time_left
        try:
            self.context._rebuild(self.snapshot, named.id, time_left())
            named.id = self.snapshot.id
        except InvalidRequestError:  # as when its last answer left no room for another token
            if not named.HasField("position"):
                raise
            self.shorter = self.snapshot.up_to(named)
            self.context._rebuild(self.shorter, self.shorter.id, time_left())
            named.id = self.shorter.id

    def finish(self, resumer: Resumer, answer: Answer, summary: pb.Summary) -> None:
        if self.shorter:
            self.context._release(self.shorter.id)
        if resumer.request.HasField("keep"):
            after = self.context._after(self.snapshot, resumer.request, answer, summary)
            self.context._become(after)
            if not after.is_built:
                with suppress(ClientError):  # the next use tries again, and raises
                    self.context._rebuild(after, after.id, resumer.patience.time_left())


def _persist(method: Any, request: object, patience: Patience) -> Any:
    while True:
        try:
            response = method(request, **patience.next_call())
        except grpc.RpcError as error:
            failure = error
        else:
            patience.note_progress()
            return response
        time.sleep(patience.pause_after(failure))
