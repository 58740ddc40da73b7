"""Adds the events of one stream up to an answer."""

from kvrelay.client.answers import Answer, Delta
from kvrelay.client.errors import CancelledError, ClientError
from kvrelay.client.resuming import Resumer
from kvrelay.v1 import inference_pb2 as pb


class Transcript:
    """What a stream has delivered so far: the part that the sync and asyncio streams share."""

    def __init__(self, resumer: Resumer) -> None:
        self._resumer = resumer
        self._deltas: list[Delta] = []
        self._answer: Answer | None = None
        self._cancelled = False

    @property
    def text(self) -> str:
        """The text so far. It stays readable after a cancel or a fault."""
        return "".join(delta.text for delta in self._deltas)

    @property
    def reasoning(self) -> str:
        """The thought so far, likewise."""
        return "".join(delta.reasoning for delta in self._deltas)

    @property
    def answer(self) -> Answer:
        """The finished answer, once the stream has been read to its end."""
        if self._answer is not None:
            return self._answer
        if self._cancelled:
            raise CancelledError("the answer was cancelled before its end")
        raise ClientError("the stream has no answer until it has been read to its end")

    def _record(self, response: pb.GenerateResponse) -> Delta | None:
        """Events of kinds that a later release adds are passed over."""
        if response.HasField("delta"):
            if self._resumer:
                self._resumer.note(response.delta)
            self._deltas.append(Delta.from_proto(response.delta))
            return self._deltas[-1]
        if response.HasField("summary"):
            self._answer = Answer.from_events(self._deltas, response.summary)
        return None

    @property
    def _is_over(self) -> bool:
        return self._answer is not None or self._cancelled
