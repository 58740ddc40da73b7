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
_STEPS_IN_A_CALL = 1024  # the gateway's max_earlier_calls
_UNBUILT = "unbuilt"  # an id that no gateway finds


@dataclass
class Step:
    """One Prefill call, and the position at which it left the context, if that is known."""

    request: pb.PrefillContextRequest
    end: int | None = None

    def after(self, id: str) -> pb.PrefillContextRequest:
        """Its request, for the context that has this id now."""
        request = pb.PrefillContextRequest()
        request.CopyFrom(self.request)
        request.context.id = id
        return request

    def up_to(self, position: int) -> "Step":
        """Without the part of an answer that lies past `position`, which may fill the context."""
        surplus = min((self.end or 0) - position, len(self.request.generated_ids))
        if self.end is None or surplus <= 0:
            return self
        request = self.after(_UNBUILT)
        del request.generated_ids[-surplus:]
        return Step(request, self.end - surplus)


@dataclass(eq=False)
class Snapshot:
    """A context as it was at one time. Its `steps` build it again, under another `id`."""

    steps: tuple[Step, ...]
    id: str = _UNBUILT
    position: int = 0

    @property
    def is_built(self) -> bool:
        return self.id != _UNBUILT

    def take(self, context: pb.ContextPosition) -> None:
        self.id, self.position = context.id, context.position
        self.steps[-1].end = context.position

    def up_to(self, place: pb.ContextPosition) -> "Snapshot":
        """One that is yet to be built, without the steps that lie past `place`."""
        steps = list(self.steps)
        while place.HasField("position") and len(steps) > 1:
            before = steps[-1].request.context
            start = before.position if before.HasField("position") else steps[-2].end
            if start is None or start < place.position:
                steps[-1] = steps[-1].up_to(place.position)
                break
            steps.pop()
        return Snapshot(tuple(steps))

    def rebuilding(self) -> Iterator[pb.PrefillContextRequest]:
        """The calls that build it again. Each but the first needs the id that the last one gave."""
        first = self.steps[0].request
        for at in range(0, len(self.steps), _STEPS_IN_A_CALL):
            steps = self.steps[at : at + _STEPS_IN_A_CALL]
            yield pb.PrefillContextRequest(
                parts=pb.RawParts(),
                cache_salt=first.cache_salt,
                lease=first.lease,
                earlier=[pb.EarlierCall(request=step.request, end=step.end) for step in steps],
            )

    def followed_by(self, request: pb.PrefillContextRequest) -> "Snapshot":
        return Snapshot((*self.up_to(request.context).steps, Step(request)))


class ContextState:
    """A prompt that the cluster has computed and keeps. `position` is its length."""

    def __init__(self, prompt: Prompt, options: ContextOptions) -> None:
        first = prefill_request(prompt, options, ContextOptions)
        self._current = Snapshot((Step(first),))
        self._lease = first.lease
        self._is_raw = not first.HasField("chat")
        self._held: set[str] = set()  # every id that is yet to be released
        self._leased = ""  # the id of its latest lease, which is kept until it has the next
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
            request.keep.replaces = self._leased
        return request

    def _after(
        self, before: Snapshot, request: pb.GenerateRequest, answer: Answer, summary: pb.Summary
    ) -> Snapshot:
        """What `keep` made. If the gateway could not keep it, it is yet to be built."""
        after = before.followed_by(self._answered(request, answer))
        after.position = answer.stats.prompt_tokens + answer.stats.generated_tokens
        after.steps[-1].end = after.position if self._is_raw else None  # a chat's is only near it
        if summary.HasField("context"):
            after.take(summary.context)
            self._held.add(after.id)
        return after

    def _answered(self, request: pb.GenerateRequest, answer: Answer) -> pb.PrefillContextRequest:
        kind = request.WhichOneof("input")
        input: dict[str, Any] = {kind: getattr(request, kind)} if kind else {}
        step = pb.PrefillContextRequest(**input, context=request.context, lease=self._lease)
        if self._is_raw:
            step.generated_ids.extend(answer.token_ids)
            return step
        if step.chat.continue_final_message and step.chat.messages:
            last, more = step.chat.messages[-1], answer.message.to_proto()
            more.role, more.reasoning = last.role, last.reasoning + more.reasoning
            last.MergeFrom(more)
        else:
            step.chat.messages.append(answer.message.to_proto())
        step.chat.continue_final_message = False
        return step

    def _let_go(self) -> str:
        """The id of the lease that the context has moved on from, if it has."""
        if not self._current.is_built or self._leased == self._current.id:
            return ""
        earlier, self._leased = self._leased, self._current.id
        return earlier

    def _like_ours(self, prompt: Prompt, options: Any) -> Any:
        self._require_unreleased()
        return {"raw": self._is_raw and isinstance(prompt, str), **options}

    def _require_unreleased(self) -> None:
        if self._released:
            raise InvalidRequestError("the context has been released")


def _at(snapshot: Snapshot, position: int | None) -> pb.ContextPosition:
    with naming("position"):
        return pb.ContextPosition(id=snapshot.id, position=int_if_whole(position))
