"""Builds a response from the events of its answer: as one object, or as numbered events."""

import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator

from kvrelay.core.job import FinishReason
from kvrelay.gateway.http.answers import Events
from kvrelay.gateway.http.errors import TOO_LONG, Failure, json_bytes, report
from kvrelay.gateway.http.frames import named_frame
from kvrelay.gateway.http.json_text import Json
from kvrelay.gateway.http.openai.reasoning import shown
from kvrelay.gateway.http.responses.body import Parsed
from kvrelay.gateway.http.responses.output import Output
from kvrelay.gateway.http.responses.stored import StoredResponses, new_stem
from kvrelay.output.events import Summary, Usage
from kvrelay.rpc.logs import request_id

# A failed response's code, by the status that it would have had. Codex tries any other again.
_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseReply:
    def __init__(self, parsed: Parsed, model: str, stored: StoredResponses) -> None:
        self.streamed = parsed.streamed
        self._request = parsed.request
        self._stored = stored
        self._to_store = parsed.conversation
        # Whoever has a stored response's id can read it, so that id must be a secret.
        stem = "" if parsed.conversation is None else new_stem(parsed.conversation)
        self._output = Output(stem or parsed.digest, parsed.callees)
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
        """Before the last event, on which a client may send its next request."""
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
        """The error's fields come twice: the event's type has them flat, and SDKs raise `error`."""
        code = TOO_LONG if failure.code == TOO_LONG else _CODES.get(failure.status, "server_error")
        error = {"code": code, "message": failure.body()["error"]["message"]}
        return [
            {"type": "error", **error, "param": failure.param, **failure.body()},
            {"type": "response.failed", "response": self._response("failed") | {"error": error}},
        ]

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": list(self._output.items), **unknown}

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
