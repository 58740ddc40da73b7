"""What both kinds of context share: the inputs that they keep, and the requests that they send."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvrelay.client.answers import Answer
from kvrelay.client.errors import InvalidRequestError
from kvrelay.client.requests import (
    ContextOptions,
    GenerateOptions,
    Prompt,
    PromptOptions,
    generate_request,
    int_if_whole,
    naming,
    prefill_request,
)
from kvrelay.v1 import inference_pb2 as pb

RELEASE_SECONDS = 10.0  # past this, a lease is left to run out
_UNBUILT = "unbuilt"  # an id that no gateway finds


@dataclass(eq=False)
class Snapshot:
    """A context as it was at one time. Its `steps` build it again, under another `id`."""

    steps: tuple[pb.PrefillContextRequest, ...]
    id: str = _UNBUILT
    position: int = 0

    @property
    def is_built(self) -> bool:
        return self.id != _UNBUILT

    def take(self, context: pb.ContextPosition) -> None:
        self.id, self.position = context.id, context.position


class ContextState:
    """A prompt that the cluster has computed and keeps. `position` is its length."""

    def __init__(self, prompt: Prompt, options: ContextOptions) -> None:
        first = prefill_request(prompt, options, ContextOptions)
        self._current = Snapshot((first,))
        self._lease = first.lease
        self._is_raw = not first.HasField("chat")
        self._held: set[str] = set()  # every id that is yet to be released
        self._released = False

    @property
    def id(self) -> str:
        """It changes as the context grows, or is built again."""
        return self._current.id

    @property
    def position(self) -> int:
        return self._current.position

    def _step(
        self, prompt: Prompt, position: int | None, options: PromptOptions
    ) -> pb.PrefillContextRequest:
        step = prefill_request(prompt, self._like_ours(prompt, options), PromptOptions)
        step.lease.CopyFrom(self._lease)
        step.context.CopyFrom(_at(self._current, position))
        return step

    def _request(
        self,
        start: Snapshot,
        prompt: Prompt,
        position: int | None,
        keep: bool,
        options: GenerateOptions,
    ) -> pb.GenerateRequest:
        request = generate_request(prompt, self._like_ours(prompt, options), in_context=True)
        request.context.CopyFrom(_at(start, position))
        if keep:
            request.keep.CopyFrom(self._lease)
        return request

    def _after(
        self, before: Snapshot, request: pb.GenerateRequest, answer: Answer, summary: pb.Summary
    ) -> Snapshot:
        """What `keep` made. If the gateway could not keep it, it is yet to be built."""
        after = Snapshot((*before.steps, *self._steps_of(request, answer)), position=self.position)
        if summary.HasField("context"):
            after.take(summary.context)
            self._held.add(after.id)
        return after

    def _steps_of(
        self, request: pb.GenerateRequest, answer: Answer
    ) -> Iterator[pb.PrefillContextRequest]:
        kind = request.WhichOneof("input")
        input: dict[str, Any] = {kind: getattr(request, kind)} if kind else {}
        step = pb.PrefillContextRequest(**input, context=request.context, lease=self._lease)
        if self._is_raw:
            yield step
            tokens = pb.TokenIds(ids=answer.token_ids)
            yield pb.PrefillContextRequest(token_ids=tokens, lease=self._lease)
            return
        if step.chat.continue_final_message and step.chat.messages:
            last, more = step.chat.messages[-1], answer.message.to_proto()
            more.role, more.reasoning = last.role, last.reasoning + more.reasoning
            last.MergeFrom(more)
        else:
            step.chat.messages.append(answer.message.to_proto())
        step.chat.continue_final_message = False
        yield step

    def _like_ours(self, prompt: Prompt, options: Any) -> Any:
        self._require_unreleased()
        return {"raw": self._is_raw and isinstance(prompt, str), **options}

    def _require_unreleased(self) -> None:
        if self._released:
            raise InvalidRequestError("the context has been released")


def _at(snapshot: Snapshot, position: int | None) -> pb.ContextPosition:
    with naming("position"):
        return pb.ContextPosition(id=snapshot.id, position=int_if_whole(position))


def following(step: pb.PrefillContextRequest, id: str | None) -> pb.PrefillContextRequest:
    """The step as a request, after the context that has this id now."""
    request = pb.PrefillContextRequest()
    request.CopyFrom(step)
    if id is not None:
        request.context.id = id
    return request
