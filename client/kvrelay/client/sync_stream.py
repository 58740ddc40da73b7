"""The blocking client's stream."""

import threading
from typing import Protocol, Self

import grpc

from kvrelay.client.answers import Answer, Delta
from kvrelay.client.resuming import Resumer
from kvrelay.client.transcript import Transcript
from kvrelay.v1 import inference_pb2 as pb


class Source(Protocol):
    """The context that a stream starts from."""

    def rebuild(self, resumer: Resumer) -> None: ...

    def finish(self, resumer: Resumer, answer: Answer, summary: pb.Summary) -> None: ...


class Stream(Transcript):
    """An answer as it is generated. Iterate for its deltas; leaving the `with` block stops it."""

    def __init__(self, resumer: Resumer, source: Source | None = None) -> None:
        super().__init__(resumer)
        self._call = resumer.call()
        self._source = source
        self._woken = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        while True:
            failure = None
            try:
                for response in self._call:
                    if (delta := self._record(response)) is not None:
                        return delta
                    if response.HasField("summary") and self._source:
                        self._source.finish(self._resumer, self.answer, response.summary)
            except grpc.RpcError as error:
                failure = error
            if self._is_over:
                raise StopIteration
            self._call_again(failure)

    def cancel(self) -> None:
        """Stop the generation, from any thread. Iteration then ends without an error."""
        self._cancelled = True
        self._woken.set()
        self._call.cancel()

    def _call_again(self, failure: grpc.RpcError | None) -> None:
        resumer = self._resumer
        if self._source and resumer.should_rebuild(failure):
            self._source.rebuild(resumer)
        else:
            self._woken.wait(resumer.patience.pause_after(failure))
        if not self._cancelled:
            self._call = resumer.call()
        if self._cancelled:  # perhaps only now, and then of the old call
            self._call.cancel()
