"""The asyncio client's context. It mirrors `Context`, whose docstrings apply."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, Unpack

import grpc

from kvrelay.client.aio_stream import AsyncStream, reply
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
from kvrelay.v1 import inference_pb2 as pb


class AsyncContext(ContextState):
    """Entering the `async with` block computes it, and leaving releases it."""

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
        self._building = asyncio.Lock()
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        patience = Patience(self._connection, self._timeout)
        self._current.take(await self._prefill(self._current.steps[0].request, patience))
        self._leased = self.id
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()

    async def release(self) -> None:
        self._released = True
        for id in list(self._held):
            await self._release(id)

    async def extend(
        self,
        prompt: Prompt = "",
        *,
        position: int | None = None,
        timeout: float | None = None,
        **options: Unpack[PromptOptions],
    ) -> int:
        before, request = self._current, self._step(prompt, position, options)
        after = before.followed_by(request)
        patience = Patience(self._connection, timeout, has_begun=True)
        try:
            request = after.steps[-1].after(before.id)
            request.lease.replaces = self._leased
            after.take(await self._prefill(request, patience))
        except NotFoundError:
            await self._rebuild(after, after.id, patience.time_left())
        await self._become(after)
        return after.position

    async def generate(
        self,
        prompt: Prompt = "",
        *,
        position: int | None = None,
        keep: bool = False,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Answer:
        async with self.stream(
            prompt, position=position, keep=keep, timeout=timeout, **options
        ) as it:
            async for _ in it:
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
    ) -> AsyncStream:
        source = _Source(self, self._current)
        request = self._request(source.snapshot, prompt, position, keep, options)
        patience = Patience(self._connection, timeout, has_begun=True)
        resumer = Resumer(self._stub.Generate, request, patience)
        return AsyncStream(resumer, source)

    async def _rebuild(self, snapshot: Snapshot, lost: str, timeout: float | None) -> None:
        patience = Patience(self._connection, timeout, outwaits_workers=True)
        async with self._building:
            for tries_left in reversed(range(MAX_REBUILDS)):
                try:
                    if snapshot.id == lost:  # or another task has built it
                        snapshot.take(await self._replay(snapshot, patience))
                        await self._become(self._current)
                    return
                except NotFoundError:
                    if not tries_left:
                        raise

    async def _replay(self, snapshot: Snapshot, patience: Patience) -> pb.ContextPosition:
        self._require_unreleased()
        first, *rest = snapshot.rebuilding()
        first.lease.replaces = self._leased if snapshot is self._current else ""
        built = await self._prefill(first, patience)
        for request in rest:
            request.context.id = request.lease.replaces = built.id
            try:
                built = await self._prefill(request, patience)
            finally:
                await self._release(request.context.id)
        return built

    async def _become(self, snapshot: Snapshot) -> None:
        self._current = snapshot
        if earlier := self._let_go():
            await self._release(earlier)
        if self._released:
            await self.release()

    async def _prefill(
        self, request: pb.PrefillContextRequest, patience: Patience
    ) -> pb.ContextPosition:
        built: pb.ContextPosition = (await _persist(self._stub.Prefill, request, patience)).context
        self._held.add(built.id)
        return built

    async def _release(self, id: str) -> None:
        with suppress(ClientError):
            patience = Patience(self._connection, RELEASE_SECONDS)
            await _persist(self._stub.ReleaseContext, pb.ReleaseContextRequest(id=id), patience)
            self._held.discard(id)


@dataclass
class _Source:
    context: AsyncContext
    snapshot: Snapshot
    shorter: Snapshot | None = None  # built for this answer alone

    async def rebuild(self, resumer: Resumer) -> None:
        named, time_left = resumer.request.context, resumer.patience.time_left
        try:
            await self.context._rebuild(self.snapshot, named.id, time_left())
            named.id = self.snapshot.id
        except InvalidRequestError:  # as when its last answer left no room for another token
            if not named.HasField("position"):
                raise
            self.shorter = self.snapshot.up_to(named)
            await self.context._rebuild(self.shorter, self.shorter.id, time_left())
            named.id = self.shorter.id

    async def finish(self, resumer: Resumer, answer: Answer, summary: pb.Summary) -> None:
        if self.shorter:
            await self.context._release(self.shorter.id)
        if resumer.request.HasField("keep"):
            after = self.context._after(self.snapshot, resumer.request, answer, summary)
            await self.context._become(after)
            if not after.is_built:
                with suppress(ClientError):  # the next use tries again, and raises
                    await self.context._rebuild(after, after.id, resumer.patience.time_left())


async def _persist(method: Any, request: object, patience: Patience) -> Any:
    while True:
        try:
            response = await reply(method(request, **patience.next_call()))
        except grpc.RpcError as error:
            failure = error
        else:
            patience.note_progress()
            return response
        await asyncio.sleep(patience.pause_after(failure))
