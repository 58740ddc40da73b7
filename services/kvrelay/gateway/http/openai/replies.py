"""Builds a response from the events of its answers: as one object, or as chunks."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import NamedTuple, Protocol

from kvrelay.core.request import Request
from kvrelay.gateway.http.echo import ScoredSummary
from kvrelay.gateway.http.encoding import Json, frame, json_bytes
from kvrelay.gateway.http.errors import report
from kvrelay.gateway.http.exchange import Events
from kvrelay.gateway.http.openai.chat_options import shown
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.output.events import Delta, PositionLogprobs, Summary, TokenLogprob
from kvrelay.rpc.logs import request_id

# JSON has no infinity, and this is what OpenAI sends in its place.
_LEAST_LOGPROB = -9999.0
# More tokens and alternatives than this are encoded on a thread, so as not to delay other streams.
_INLINE_ENTRIES = 2048


class ChoiceWriter(Protocol):
    """What differs between the endpoints. One instance renders one choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    # Whether `prompt_logprobs` is a field of each choice, or of the response.
    scores_in_choices: bool

    def opening(self) -> Json | None: ...
    def chunk(self, delta: Delta) -> Json: ...
    def whole(self, answer: Delta, summary: Summary) -> Json: ...


def json_logprob(token: TokenLogprob) -> float:
    return max(_LEAST_LOGPROB, token.logprob)


def _ranked(position: PositionLogprobs, own_rank: int) -> Json:
    """vLLM's shape: by token id, the prompt's own token and then the likeliest."""
    ranks = {token.token_id: rank for rank, token in enumerate(position.top, 1)}
    return {
        str(token.token_id): {
            "logprob": json_logprob(token),
            "rank": ranks.get(token.token_id, own_rank),
            "decoded_token": token.piece.decode(errors="replace"),
        }
        for token in (position.chosen, *position.top)
    }


class ParsedBody(NamedTuple):
    """A chat or completion body: a request for each choice, in order, and how to reply."""

    requests: list[Request]
    streamed: bool
    include_usage: bool
    prompt_logprobs: int | None
    writer: Callable[[], ChoiceWriter]


class OpenAiReply:
    def __init__(self, parsed: ParsedBody, model: str, receipt: ReceiptWriter) -> None:
        self.streamed = parsed.streamed
        self._include_usage = parsed.include_usage
        self._requests = parsed.requests
        self._writers = [parsed.writer() for _ in parsed.requests]
        self._summaries: dict[int, Summary] = {}
        self._receipt = receipt
        self._head: Json = {
            "id": self._writers[0].id_prefix + request_id(),
            "created": int(time.time()),
            "model": model,
            "seed": parsed.requests[0].sampling.seed,
        }

    async def whole(self, events: Events) -> bytes:
        deltas: list[list[Delta]] = [[] for _ in self._writers]
        async for index, event in events:
            if isinstance(event, Summary):
                self._summaries[index] = event
            else:
                deltas[index].append(shown(event, self._requests[index]))
        entries = sum(map(len, deltas)) * (1 + (self._requests[0].logprobs or 0))
        if entries <= _INLINE_ENTRIES and not isinstance(self._summaries[0], ScoredSummary):
            return json_bytes(self._whole(deltas))
        return await asyncio.to_thread(lambda: json_bytes(self._whole(deltas), yielding=True))

    def _whole(self, deltas: list[list[Delta]]) -> Json:
        choices = [self._whole_choice(index, each) for index, each in enumerate(deltas)]
        kind = self._writers[0].whole_object
        whole = {**self._head, "object": kind, "choices": choices, "usage": self._usage()}
        whole |= self._receipt.fields()
        for index, place in enumerate(choices if self._writers[0].scores_in_choices else [whole]):
            if isinstance(summary := self._summaries[index], ScoredSummary):
                place["prompt_logprobs"] = [None, *(_ranked(*each) for each in summary.prompt())]
        return whole

    async def stream(self, events: Events) -> AsyncGenerator[str, None]:
        """A stream that fails ends with an error in place of [DONE], and the SDKs raise it."""
        try:
            async for chunk in self._chunks(events):
                yield frame(chunk)
        except Exception as error:
            yield frame(report(error).body())
        else:
            yield frame("[DONE]")

    def keep_alive(self) -> str:
        """An empty chunk of a choice that has not ended, since many clients read `choices[0]`."""
        index = next((at for at in range(len(self._writers)) if at not in self._summaries), 0)
        return frame(self._chunk(index, self._writers[index].chunk(Delta("", ()))))

    def _chunk(self, index: int, content: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": index, **content, "finish_reason": finish_reason}
        usage = {"usage": None} if self._include_usage else {}
        head = {**self._head, **self._receipt_fields(), "object": self._writers[0].chunk_object}
        return {**head, **usage, "choices": [choice]}

    def _receipt_fields(self) -> Json:
        """The first chunk and the last ones have the receipt, and all have the fingerprint."""
        if "system_fingerprint" in self._head and len(self._summaries) < len(self._writers):
            return {}
        fields = self._receipt.fields()
        self._head["system_fingerprint"] = fields["system_fingerprint"]
        return fields

    async def _chunks(self, events: Events) -> AsyncIterator[Json]:
        for index, writer in enumerate(self._writers):
            if opening := writer.opening():
                yield self._chunk(index, opening)
        async for index, event in events:
            writer = self._writers[index]
            if isinstance(event, Summary):
                self._summaries[index] = event
                yield self._chunk(index, writer.chunk(Delta("", ())), event.finish_reason)
            else:
                delta = shown(event, self._requests[index])
                if delta.text or delta.logprobs or delta.reasoning or delta.tool_calls:
                    yield self._chunk(index, writer.chunk(delta))
        if self._include_usage:
            yield self._chunk(0, {}) | {"choices": [], "usage": self._usage()}

    def _whole_choice(self, index: int, deltas: list[Delta]) -> Json:
        answer = Delta(
            "".join(delta.text for delta in deltas),
            tuple(token for delta in deltas for token in delta.token_ids),
            tuple(position for delta in deltas for position in delta.logprobs),
            "".join(delta.reasoning for delta in deltas),
        )
        summary = self._summaries[index]
        content = self._writers[index].whole(answer, summary)
        return {"index": index, **content, "finish_reason": summary.finish_reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it gets."""
        usages = [self._summaries[index].usage for index in range(len(self._requests))]
        pairs = zip(usages, self._requests, strict=True)
        prompts = [usage for usage, request in pairs if request.sampling.choice_index == 0]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.generated_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages),
                **(self._prediction_counts() if self._requests[0].prediction else {}),
            },
        }

    def _prediction_counts(self) -> Json:
        stats = [summary.stats for summary in self._summaries.values()]
        return {
            "accepted_prediction_tokens": sum(each.accepted_prediction_tokens for each in stats),
            "rejected_prediction_tokens": sum(each.rejected_prediction_tokens for each in stats),
        }
