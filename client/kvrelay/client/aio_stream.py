"""The asyncio client's stream. It mirrors `Stream`."""

import asyncio
from collections.abc import Awaitable
from typing import Any, Protocol, Self

import grpc

from kvrelay.client.answers import Answer, Delta
from kvrelay.client.errors import CancelledError
from kvrelay.client.resuming import Resumer
from kvrelay.client.transcript import Transcript
from kvrelay.v1 import inference_pb2 as pb


class Source(Protocol):
    async def rebuild(self, resumer: Resumer) -> None: ...

    async def finish(self, resumer: Resumer, answer: Answer, summary: pb.Summary) -> None: ...


class AsyncStream(Transcript):
    """An answer as it is generated. Leaving the block, or cancelling the reader, stops it."""

    def __init__(self, resumer: Resumer, source: Source | None = None) -> None:
        super().__init__(resumer)
        self._call = resumer.call()
        self._source = source

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        while True:
            failure = None
            try:
                while (response := await reply(self._call.read())) is not grpc.aio.EOF:
                    if (delta := self._record(response)) is not None:
                        return delta
                    if response.HasField("summary") and self._source:
                        await self._source.finish(self._resumer, self.answer, response.summary)
            except grpc.RpcError as error:
                failure = error
            except CancelledError:
                if not self._cancelled:
                    raise
            if self._is_over:
                raise StopAsyncIteration
            await self._call_again(failure)

    def cancel(self) -> None:
        """Stop the generation, from any task. Iteration then ends without an error."""
        self._cancelled = True
        self._call.cancel()

    async def _call_again(self, failure: grpc.RpcError | None) -> None:
        resumer = self._resumer
        if self._source and resumer.should_rebuild(failure):
            await self._source.rebuild(resumer)
        else:
            await asyncio.sleep(resumer.patience.pause_after(failure))
        if not self._cancelled:
            self._call = resumer.call()


async def reply(pending: Awaitable[Any]) -> Any:
    try:
        return await pending
    except asyncio.CancelledError:
        # grpc.aio reports a cancelled call as if the task that reads it had been cancelled.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise CancelledError("the call was cancelled, or its client closed") from None
