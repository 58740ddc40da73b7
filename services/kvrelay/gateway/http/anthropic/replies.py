"""Writes an answer as an Anthropic message or event stream, and errors in Anthropic's format."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

from fastapi import Response

from kvrelay.core.job import FinishReason
from kvrelay.gateway.http.anthropic.messages import signature_of
from kvrelay.gateway.http.encoding import Json, json_bytes, json_response, named_frame
from kvrelay.gateway.http.errors import OVERLOADED, TOO_LONG, Failure, report
from kvrelay.gateway.http.exchange import Events
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.output.events import Delta, Summary, Usage
from kvrelay.rpc.logs import request_id

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def error_response(failure: Failure) -> Response:
    return json_response(error_body(failure), _status(failure), failure.headers())


def error_body(failure: Failure) -> dict[str, Any]:
    error = {"type": _TYPES.get(_status(failure), "api_error"), "message": _message(failure)}
    return {"type": "error", "error": error, "request_id": request_id()}


def _status(failure: Failure) -> int:
    if failure.too_large:
        return 413
    # In Anthropic's API, 429 means that the caller's quota is used up, and 529 means overload.
    return 529 if failure.code == OVERLOADED else failure.status


def _message(failure: Failure) -> str:
    if failure.code == TOO_LONG:
        # Agents look for these words, and then shorten their history.
        return f"prompt is too long: {failure.message}"
    if failure.param and "[" in failure.param and failure.param not in failure.message:
        return f"{failure.param}: {failure.message}"
    return failure.message


@dataclass(frozen=True)
class MessageReply:
    """The reply of /v1/messages.

    A stream's first event reports `prompt_tokens`. The cached count is known only at its end.
    """

    model: str
    seed: int | None
    max_tokens: int
    streamed: bool
    hides_thought: bool
    prompt_tokens: int
    receipt: ReceiptWriter

    async def whole(self, events: Events) -> bytes:
        *deltas, summary = [event async for event in self._kept(events)]
        content: list[Json] = []
        if thought := "".join(delta.reasoning for delta in deltas):
            shown, hidden = ("", thought) if self.hides_thought else (thought, "")
            content.append(_thinking(shown, signature_of(hidden)))
        if text := "".join(delta.text for delta in deltas):
            content.append(_text(text))
        content += [_tool_use(c.id, c.name, json.loads(c.arguments)) for c in summary.tool_calls]
        return json_bytes(self._message(content, summary.usage) | self._ending(summary))

    async def stream(self, events: Events) -> AsyncGenerator[str, None]:
        """A stream that fails ends with an error in place of message_stop. SDKs raise it."""
        try:
            async for event in self._events(events):
                yield named_frame(event)
        except Exception as error:
            yield named_frame(error_body(report(error)))

    def keep_alive(self) -> str:
        return named_frame({"type": "ping"})

    async def _events(self, events: Events) -> AsyncIterator[Json]:
        opening = self._message([], Usage(self.prompt_tokens, 0, 0))
        yield {"type": "message_start", "message": opening}
        blocks = _BlockWriter(self.hides_thought)
        async for event in self._kept(events):
            if isinstance(event, Delta):
                for each in blocks.add(event):
                    yield each
                continue
            # A client may run a tool call once its block stops, so a truncated one never stops.
            if blocks.calls == len(event.tool_calls):
                for each in blocks.close():
                    yield each
            usage = self._usage(event.usage)
            ending = {"delta": self._ending(event), "usage": usage, **self.receipt.fields()}
            yield {"type": "message_delta", **ending}
            yield {"type": "message_stop"}

    async def _kept(self, events: Events) -> AsyncIterator[Any]:
        """A `max_tokens` of 0 still draws one token, which is dropped here."""
        async for _, event in events:
            if self.max_tokens or isinstance(event, Summary):
                yield event

    def _message(self, content: list[Json], usage: Usage) -> Json:
        return {
            "id": f"msg_{request_id()}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(usage),
            "seed": self.seed,
            **self.receipt.fields(),
        }

    def _ending(self, summary: Summary) -> Json:
        reason = self._stop_reason(summary)
        matched = summary.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": matched}

    def _stop_reason(self, summary: Summary) -> str:
        if summary.finish_reason is FinishReason.LENGTH or not self.max_tokens:
            ran_out = summary.usage.generated_tokens < self.max_tokens
            return "model_context_window_exceeded" if ran_out else "max_tokens"
        if summary.finish_reason is FinishReason.TOOL_CALLS:
            return "tool_use"
        return "stop_sequence" if summary.stop_string else "end_turn"

    def _usage(self, usage: Usage) -> Json:
        """Anthropic's usage object, whose three input counts add up to the prompt's length."""
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": min(usage.generated_tokens, self.max_tokens),
            "output_tokens_details": {
                "thinking_tokens": min(usage.reasoning_tokens, self.max_tokens)
            },
        }


class _BlockWriter:
    """Turns deltas into the events of numbered blocks, of which one is open at a time."""

    def __init__(self, hides_thought: bool) -> None:
        self.calls = 0
        self._hides_thought = hides_thought
        self._hidden: list[str] = []
        self._index = -1
        self._open = ""

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._think(delta.reasoning)
        if delta.text:
            if self._open != "text":
                yield from self._start(_text(""))
            yield self._delta("text_delta", text=delta.text)
        for call in delta.tool_calls:
            if call.call_index == self.calls:
                self.calls += 1
                yield from self._start(_tool_use(call.id, call.name, {}))
            if call.arguments:
                yield self._delta("input_json_delta", partial_json=call.arguments)

    def close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=signature_of("".join(self._hidden)))
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _think(self, thought: str) -> Iterator[Json]:
        if self._open != "thinking":
            yield from self._start(_thinking("", ""))
        if self._hides_thought:
            self._hidden.append(thought)
        else:
            yield self._delta("thinking_delta", thinking=thought)

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self.close()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _thinking(thought: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": thought, "signature": signature}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
