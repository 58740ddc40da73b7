"""Builds a response from the events of its answer: as one object, or as numbered events."""

import itertools
import time
from collections.abc import AsyncIterator

from kvrelay.core.job import FinishReason
from kvrelay.gateway.http.answers import Events
from kvrelay.gateway.http.errors import Failure, json_bytes, report
from kvrelay.gateway.http.frames import named_frame
from kvrelay.gateway.http.json_text import Json
from kvrelay.gateway.http.openai.reasoning import shown
from kvrelay.gateway.http.responses.body import Parsed
from kvrelay.gateway.http.responses.output import Output
from kvrelay.output.events import Summary, Usage
from kvrelay.rpc.logs import request_id


class ResponseReply:
    def __init__(self, parsed: Parsed, model: str) -> None:
        self.streamed = parsed.streamed
        self._request = parsed.request
        self._output = Output(parsed.digest, parsed.names)
        self._numbers = itertools.count()
        self._head = {
            "id": f"resp_{request_id()}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **parsed.settings,
        }

    async def whole(self, events: Events) -> bytes:
        async for event in self._events(events):
            last = event
        return json_bytes(last["response"])

    async def stream(self, events: Events) -> AsyncIterator[str]:
        try:
            async for event in self._events(events):
                yield self._written(event)
        except Exception as error:
            for event in self._failing(report(error)):
                yield self._written(event)

    async def _events(self, events: Events) -> AsyncIterator[Json]:
        yield {"type": "response.created", "response": self._response("in_progress")}
        yield {"type": "response.in_progress", "response": self._response("in_progress")}
        async for _, event in events:
            if isinstance(event, Summary):
                for each in (*self._output.end(event), self._last(event)):
                    yield each
            else:
                for each in self._output.add(shown(event, self._request)):
                    yield each

    def _last(self, summary: Summary) -> Json:
        ending: Json = {"completed_at": int(time.time())}
        status = "completed"
        if summary.finish_reason is FinishReason.LENGTH:
            status, ending = "incomplete", {"incomplete_details": {"reason": "max_output_tokens"}}
        response = self._response(status) | ending | {"usage": _usage(summary.usage)}
        return {"type": f"response.{status}", "response": response}

    def _failing(self, failure: Failure) -> list[Json]:
        """The error's fields come twice: the event's type has them flat, and SDKs raise `error`."""
        code = "rate_limit_exceeded" if failure.status == 429 else "server_error"
        error = {"code": code, "message": failure.message}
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
