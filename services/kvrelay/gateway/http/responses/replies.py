"""Writes an answer as a Responses API object, or as the numbered events that build one."""

import itertools
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from kvrelay.core.job import FinishReason
from kvrelay.gateway.http.encoding import Json, json_bytes, named_frame
from kvrelay.gateway.http.errors import TOO_LONG, Failure, report
from kvrelay.gateway.http.exchange import Events
from kvrelay.gateway.http.openai.chat_options import shown
from kvrelay.gateway.http.openai.tools import InputReader
from kvrelay.gateway.http.responses.body import ParsedResponseBody
from kvrelay.gateway.http.responses.stored import StoredResponses, new_stem
from kvrelay.gateway.http.responses.tools import (
    BUILT_IN_FIELDS,
    Callee,
    built_in_item_fields,
)
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.output.events import Delta, Summary, Usage
from kvrelay.rpc.logs import request_id


@dataclass
class _ItemWriter(ABC):
    """Builds output item number `index`, and gives its events."""

    id_prefix: ClassVar[str]
    # The item's text arrives in the events `response.{text_event}.delta` and `.done`.
    text_event: ClassVar[str]
    text_event_fields: ClassVar[Json] = {}

    stem: str
    index: int
    pieces: list[str] = field(default_factory=list, init=False)

    def begin(self) -> Iterator[Json]:
        item = self.whole("in_progress")
        yield {"type": "response.output_item.added", "output_index": self.index, "item": item}

    def add(self, piece: str) -> Iterator[Json]:
        if piece:
            self.pieces.append(piece)
            yield self._progress("delta", delta=piece)

    @abstractmethod
    def end(self, item: Json) -> Iterator[Json]:
        """The events that come just before `response.output_item.done`."""

    def whole(self, status: str) -> Json:
        return {"id": self._id, "status": status, **self._fields(status)}

    @abstractmethod
    def so_far(self, status: str) -> Json | None:
        """The item as its events have built it."""

    @property
    def _id(self) -> str:
        return f"{self.id_prefix}_{self.stem}{self.index:02x}"

    @property
    def _text(self) -> str:
        return "".join(self.pieces)

    def _event(self, kind: str, **fields: object) -> Json:
        return {
            "type": f"response.{kind}",
            "item_id": self._id,
            "output_index": self.index,
            **fields,
        }

    def _progress(self, step: str, **fields: object) -> Json:
        return self._event(f"{self.text_event}.{step}", **self.text_event_fields, **fields)

    @abstractmethod
    def _fields(self, status: str) -> Json: ...


@dataclass
class _CallWriter(_ItemWriter):
    id_prefix = "fc"
    text_event = "function_call_arguments"

    call: Json

    def so_far(self, status: str) -> Json | None:
        """An unfinished call is left out of a response that has ended."""
        return self.whole(status) if status == "in_progress" else None

    def end(self, item: Json) -> Iterator[Json]:
        yield self._progress("done", name=item["name"], arguments=item["arguments"])

    def _fields(self, status: str) -> Json:
        return {"type": "function_call", **self.call, "arguments": self._text}


@dataclass
class _CustomCallWriter(_CallWriter):
    id_prefix = "ctc"
    text_event = "custom_tool_call_input"

    reader: InputReader = field(default_factory=InputReader)

    def add(self, piece: str) -> Iterator[Json]:
        return super().add(self.reader.read(piece))

    def end(self, item: Json) -> Iterator[Json]:
        yield self._progress("done", input=item["input"])

    def _fields(self, status: str) -> Json:
        return {"type": "custom_tool_call", **self.call, "input": self._text}


@dataclass
class _BuiltInCallWriter(_CallWriter):
    """A built-in tool's call. Clients need its arguments whole, so its events come at its end."""

    kind: str

    def begin(self) -> Iterator[Json]:
        return iter(())

    def add(self, piece: str) -> Iterator[Json]:
        self.pieces.append(piece)
        return iter(())

    def so_far(self, status: str) -> Json | None:
        return None

    def end(self, item: Json) -> Iterator[Json]:
        return super().begin()

    def _fields(self, status: str) -> Json:
        arguments = built_in_item_fields(self.kind, json.loads(self._text))
        return {"type": f"{self.kind}_call", **self.call, **arguments}


class _TextWriter(_ItemWriter):
    """An item whose text is the one part of its content."""

    def begin(self) -> Iterator[Json]:
        yield from super().begin()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def end(self, item: Json) -> Iterator[Json]:
        (part,) = item["content"]
        yield self._progress("done", text=part["text"])
        yield self._event("content_part.done", content_index=0, part=part)

    def so_far(self, status: str) -> Json | None:
        return self.whole(status) | {"content": [self._part()]}

    def _content(self, status: str) -> list[Json]:
        return [] if status == "in_progress" else [self._part()]

    @abstractmethod
    def _part(self) -> Json: ...


class _ReasoningWriter(_TextWriter):
    id_prefix = "rs"
    text_event = "reasoning_text"
    text_event_fields: ClassVar[Json] = {"content_index": 0}

    def _fields(self, status: str) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content(status)}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._text}


class _MessageWriter(_TextWriter):
    id_prefix = "msg"
    text_event = "output_text"
    text_event_fields: ClassVar[Json] = {"content_index": 0, "logprobs": []}

    def _fields(self, status: str) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content(status)}

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}


class OutputWriter:
    """Turns deltas into output items. `items` are the finished ones, with ids made from `stem`."""

    def __init__(self, stem: str, callees: dict[str, Callee]) -> None:
        self.items: list[Json] = []
        self._stem = stem
        self._callees = callees
        self._open: _ItemWriter | None = None
        self._calls = 0

    def add(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._write(_ReasoningWriter, delta.reasoning)
        if delta.text:
            yield from self._write(_MessageWriter, delta.text)
        for piece in delta.tool_calls:
            if piece.id:
                yield from self._close("completed")
                self._open = self._call(piece.id, self._callees[piece.name])
                self._calls += 1
                yield from self._open.begin()
            assert self._open
            yield from self._open.add(piece.arguments)

    def end(self, summary: Summary) -> Iterator[Json]:
        cut_short = summary.finish_reason is FinishReason.LENGTH
        if not self._calls:
            if not cut_short:  # even an empty answer is a message, which agents wait for
                yield from self._write(_MessageWriter, "")
            yield from self._close("incomplete" if cut_short else "completed")
        # A truncated call gets no done event, since clients run a call on that event.
        elif self._calls == len(summary.tool_calls):
            yield from self._close("completed")

    def so_far(self, status: str = "incomplete") -> list[Json]:
        """With the item that is still open, which gets this status."""
        last = self._open and self._open.so_far(status)
        return [*self.items, last] if last else list(self.items)

    def _call(self, call_id: str, callee: Callee) -> _CallWriter:
        fields = self._stem, len(self.items), {"call_id": call_id, **callee.naming}
        if callee.type in BUILT_IN_FIELDS:
            return _BuiltInCallWriter(*fields, callee.type)
        return _CustomCallWriter(*fields) if callee.type == "custom" else _CallWriter(*fields)

    def _write(self, kind: type[_TextWriter], text: str) -> Iterator[Json]:
        if not isinstance(self._open, kind):
            yield from self._close("completed")
            self._open = kind(self._stem, len(self.items))
            yield from self._open.begin()
        yield from self._open.add(text)

    def _close(self, status: str) -> Iterator[Json]:
        if self._open:
            writer, self._open = self._open, None
            self.items.append(item := writer.whole(status))
            yield from writer.end(item)
            yield {"type": "response.output_item.done", "output_index": writer.index, "item": item}


# A failed response's error code, by its HTTP status. Codex retries on any other code.
_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseReply:
    def __init__(
        self,
        parsed: ParsedResponseBody,
        model: str,
        stored: StoredResponses,
        receipt: ReceiptWriter,
    ) -> None:
        self.streamed = parsed.streamed
        self._request = parsed.request
        self._stored = stored
        self._receipt = receipt
        self._to_store = parsed.conversation
        # Whoever has a stored response's id can read it, so that id must be a secret.
        stem = "" if parsed.conversation is None else new_stem(parsed.conversation)
        self._output = OutputWriter(stem or parsed.digest, parsed.callees)
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{stem or request_id()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **parsed.settings,
        }

    async def whole(self, events: Events) -> bytes:
        async for event in self._events(events):
            last = event
        return json_bytes(last["response"])

    async def stream(self, events: Events) -> AsyncGenerator[str, None]:
        """A stream that is cut off is stored too, since its client may refer to what it got."""
        try:
            async for event in self._events(events):
                yield self._written(event)
        except Exception as error:
            error_event, failed = self._failing(report(error))
            await self._store(failed["response"], self._output.so_far())
            for event in error_event, failed:
                yield self._written(event)
        finally:
            if self._to_store is not None and (output := self._output.so_far()):
                self._stored.keep(self._response("cancelled") | {"output": output}, self._to_store)

    def keep_alive(self) -> str:
        # With the open item, since a client may take this response in place of its own copy.
        response = self._response("in_progress") | {"output": self._output.so_far("in_progress")}
        return self._written({"type": "response.in_progress", "response": response})

    async def _events(self, events: Events) -> AsyncIterator[Json]:
        yield {"type": "response.created", "response": self._response("in_progress")}
        yield {"type": "response.in_progress", "response": self._response("in_progress")}
        async for _, event in events:
            if isinstance(event, Summary):
                for each in self._output.end(event):
                    yield each
                last = self._last(event)
                await self._store(last["response"], self._output.items)
                yield last
            else:
                for each in self._output.add(shown(event, self._request)):
                    yield each

    async def _store(self, response: Json, output: list[Json]) -> None:
        """Store the response before its last event, after which the client may refer to it."""
        conversation, self._to_store = self._to_store, None
        if conversation is not None:
            response["store"] = await self._stored.keep(response | {"output": output}, conversation)

    def _last(self, summary: Summary) -> Json:
        ending: Json = {"completed_at": int(time.time())}
        status = "completed"
        if summary.finish_reason is FinishReason.LENGTH:
            status, ending = "incomplete", {"incomplete_details": {"reason": "max_output_tokens"}}
        response = self._response(status) | ending | {"usage": _usage(summary.usage)}
        return {"type": f"response.{status}", "response": response}

    def _failing(self, failure: Failure) -> list[Json]:
        """A failure's two events. The first has the error both flat and, for SDKs, nested."""
        code = TOO_LONG if failure.code == TOO_LONG else _CODES.get(failure.status, "server_error")
        error = {"code": code, "message": failure.body()["error"]["message"]}
        return [
            {"type": "error", **error, "param": failure.param, **failure.body()},
            {"type": "response.failed", "response": self._response("failed") | {"error": error}},
        ]

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        head = self._head | self._receipt.fields()
        return {**head, "status": status, "output": list(self._output.items), **unknown}

    def _written(self, event: Json) -> str:
        return named_frame(event | {"sequence_number": next(self._numbers)})


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        # Writing to the cache costs nothing here, so it is not counted.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    }
