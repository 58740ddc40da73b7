"""Runs the answers of one HTTP request, and sends their reply, whole or streamed.

A request with `n` or several prompts has several answers. They run a few at a time, and their
events are merged. All of them stop when the client disconnects.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Sequence,
)
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, OverloadedError
from kvrelay.core.request import Chat, Request
from kvrelay.gateway.account import current_account
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.echo import alternatives_of, scored_answer
from kvrelay.gateway.http.errors import Failure, report
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.gateway.scoring import check_score_count, with_a_token_to_draw
from kvrelay.gateway.settings import GatewaySettings
from kvrelay.output.events import Delta, Summary
from kvrelay.prompt.checks import check_options

log = logging.getLogger(__name__)

T = TypeVar("T")
# Each event with the index of its answer.
Events = AsyncIterable[tuple[int, Delta | Summary]]

# The answers of one request that run together: enough for a worker to batch, and few enough to
# leave room for other callers.
MAX_AT_ONCE = 8
# Past this many unsent events the answers pause, so that a slow reader holds back its workers.
_MAX_UNSENT = 32
# The next answer's retries, if another caller takes the slot that a finished answer freed.
_RETRIES = 20
_RETRY_SECONDS = limits.MAX_HTTP_ANSWER_WAIT_SECONDS / _RETRIES


@asynccontextmanager
async def open_answers(
    gateway: Gateway,
    requests: Sequence[Request],
    patience: float | None = None,
    prompt_logprobs: int | None = None,
    receipt: ReceiptWriter | None = None,
) -> AsyncIterator["MergedAnswers"]:
    """Start the first requests, or raise why one cannot start. Leaving the block stops them all.

    After `patience` seconds the block is entered anyway, and a refusal then comes as an event.
    """
    receipt = receipt or gateway.receipt_for(requests)
    with gateway.metrics.shared.counting_failure():
        checked = await _with_prompts_checked(gateway, requests, prompt_logprobs, receipt)
    answers = MergedAnswers(gateway, checked, prompt_logprobs, receipt)
    try:
        await answers.open(patience)
        yield answers
    finally:
        await answers.stop()


async def _with_prompts_checked(
    gateway: Gateway,
    requests: Sequence[Request],
    prompt_logprobs: int | None,
    receipt: ReceiptWriter,
) -> Sequence[Request]:
    """Validate every prompt of a batch now, since a later one may start after the 200 is sent."""
    prompts = [list(same) for _, same in itertools.groupby(requests, lambda r: r.shared_prompt)]
    echo, alternatives = requests[0].echo, alternatives_of(requests[0], prompt_logprobs)
    scores = echo or prompt_logprobs is not None
    if isinstance(requests[0].input, Chat) or len(requests if scores else prompts) == 1:
        return requests
    # All prompts share the options, so an error in them names no prompt.
    first = with_a_token_to_draw(requests[0]) if scores else requests[0]
    check_options(first, gateway.prompter.vocab_size)
    checked, scored = [], 0
    for number, same in enumerate(prompts, 1):
        try:
            token_ids = await gateway.tokenize(same[0].input)
            gateway.prompter.check_no_image_token(token_ids)
            gateway.max_tokens(first, len(token_ids), receipt)
        except InvalidRequestError as error:
            raise type(error)(f"prompt {number} of {len(prompts)}: {error}") from error
        receipt.add_prompt(token_ids)
        checked += same if echo else [replace(request, input=token_ids) for request in same]
        scored += len(same) * (len(token_ids) - 1)
        await asyncio.sleep(0)  # short prompts are tokenized on the event loop
    if scores and alternatives is not None:
        check_score_count(scored, alternatives)
    return checked


class MergedAnswers:
    """Iterates over (choice index, event) until every answer has ended, or one has failed."""

    def __init__(
        self,
        gateway: Gateway,
        requests: Sequence[Request],
        prompt_logprobs: int | None,
        receipt: ReceiptWriter,
    ) -> None:
        self._gateway = gateway
        self._prompt_logprobs = prompt_logprobs
        self._requests = requests
        self._receipt = receipt
        self._at_once = max(1, min(MAX_AT_ONCE, gateway.settings.max_requests // 2))
        self._starter: asyncio.Task[None] | None = None
        self._relays: list[asyncio.Task[None]] = []
        self._events: asyncio.Queue[tuple[int, Delta | Summary] | Exception] = asyncio.Queue()
        self._opened = asyncio.Event()
        self._failure: Exception | None = None
        self._unfinished = len(requests)
        self._being_read = False

    async def open(self, patience: float | None) -> None:
        """Return once every answer has begun, or the rest must wait for room."""
        self._starter = asyncio.create_task(self._start_all())
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._opened.wait()
        self._opened.set()
        if self._failure:
            raise self._failure

    async def stop(self) -> None:
        tasks = [task for task in (self._starter, *self._relays) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def __aiter__(self) -> "MergedAnswers":
        self._being_read = True
        return self

    async def __anext__(self) -> tuple[int, Delta | Summary]:
        if not self._unfinished:
            raise StopAsyncIteration
        if self._events.qsize() > _MAX_UNSENT:
            # A long backlog, such as an echoed prompt, must not hog the event loop.
            await asyncio.sleep(0)
        item = await self._events.get()
        self._events.task_done()
        if isinstance(item, Exception):
            raise item
        self._unfinished -= isinstance(item[1], Summary)
        if not self._unfinished:
            current_account().free_slot()
        return item

    async def _start_all(self) -> None:
        try:
            # One after another, so that the later answers to a prompt find it in the cache.
            for index in range(len(self._requests)):
                if len(self._running()) >= self._at_once:
                    await self._wait_for_room()
                await self._start(index)
        except Exception as error:
            self._fail(error)
        self._opened.set()

    async def _start(self, index: int) -> None:
        """Start one answer. Overload fails the first at once, while later ones wait and retry."""
        retries = _RETRIES if index else 0
        while True:
            begun: asyncio.Future[Exception | None] = asyncio.Future()
            self._relays = [*self._running(), asyncio.create_task(self._relay(index, begun))]
            if (error := await asyncio.shield(begun)) is None:
                return
            if not isinstance(error, OverloadedError) or not retries:
                raise error
            if not self._running():
                retries -= 1
            await self._wait_for_room()

    async def _wait_for_room(self) -> None:
        self._opened.set()
        if running := self._running():
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(_RETRY_SECONDS)

    def _running(self) -> list[asyncio.Task[None]]:
        return [task for task in self._relays if not task.done()]

    async def _relay(self, index: int, begun: asyncio.Future[Exception | None]) -> None:
        gateway, request = self._gateway, self._requests[index]
        scores = request.echo or self._prompt_logprobs is not None
        try:
            async with (
                scored_answer(gateway, request, self._prompt_logprobs, self._receipt)
                if scores
                else gateway.generate(request, receipt=self._receipt) as answer
            ):
                begun.set_result(None)
                async for event in answer:
                    self._events.put_nowait((index, event))
                    # Never pause before reading starts, since a later answer may be waiting for
                    # this one's blocks.
                    if self._being_read and self._events.qsize() > _MAX_UNSENT:
                        await self._events.join()
        except Exception as error:
            if begun.done():
                self._fail(error)
            else:
                begun.set_result(error)

    def _fail(self, error: Exception) -> None:
        # After `open` has returned, a fault is queued as an event, behind the text before it.
        if not self._opened.is_set():
            self._failure = error
            self._opened.set()
        self._events.put_nowait(error)


_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Otherwise nginx holds the events back until the answer ends.
    (b"x-accel-buffering", b"no"),
]


class Reply(Protocol):
    """How one API writes the events of a request's answers."""

    @property
    def streamed(self) -> bool: ...

    async def whole(self, events: Events) -> bytes:
        """The JSON body."""

    def stream(self, events: Events) -> AsyncGenerator[str, None]:
        """Server-sent events, each with its closing blank line. A fault must be one of them."""

    def keep_alive(self) -> str:
        """An empty event. An SSE comment would not do: clients' timeouts ignore comments."""


@dataclass(eq=False)
class Exchange(Response):
    """A response that runs its requests as it is sent, so that it can still choose its status.

    Starlette's own responses notice a hang-up only between the chunks of a stream, which leaves out
    queueing, prefill and every answer that is not streamed.

    `held_bytes` is what the reply keeps in memory, beside the requests, until it ends.
    """

    gateway: Gateway
    requests: Sequence[Request]
    receipt: ReceiptWriter
    reply: Reply
    error_response: Callable[[Failure], Response] = Failure.response
    prompt_logprobs: int | None = None
    held_bytes: int = 0

    def __post_init__(self) -> None:
        super().__init__()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await until_hang_up(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, reply = self.gateway, self.reply
        patience = gateway.settings.keep_alive_seconds if reply.streamed else None
        try:
            async with AsyncExitStack() as held:
                if self.held_bytes > limits.MAX_SMALL_REQUEST_BYTES:
                    with gateway.metrics.shared.counting_failure():
                        held.enter_context(gateway.admission.memory(self.held_bytes))
                answers = await held.enter_async_context(
                    open_answers(
                        gateway, self.requests, patience, self.prompt_logprobs, self.receipt
                    )
                )
                if reply.streamed:
                    await _Stream(reply, send, gateway.settings).send_all(answers)
                    return
                response = Response(await reply.whole(answers), media_type="application/json")
        except Exception as error:
            response = self.error_response(report(error))
        await response(scope, receive, send)


class _Stream:
    """Sends a reply's events, and its keep-alive event in every long silence between them."""

    def __init__(self, reply: Reply, send: Send, settings: GatewaySettings) -> None:
        self._reply = reply
        self._send = send
        self._settings = settings
        self._sending = asyncio.Lock()
        self._sent_at = time.monotonic()

    async def send_all(self, answers: Events) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async with aclosing(self._reply.stream(answers)) as events:
                async for event in events:
                    await self._write(event)
            keeping_alive.cancel()
            await self._send({**_body(""), "more_body": False})
        except OSError:
            # The last chunk is never sent, so no client mistakes this for a whole answer.
            log.info("the HTTP client stopped reading")
        finally:
            keeping_alive.cancel()

    async def _keep_alive(self) -> None:
        seconds = self._settings.keep_alive_seconds
        with suppress(OSError):  # the next event fails in the same way
            while True:
                silence = 0 if self._sending.locked() else time.monotonic() - self._sent_at
                if silence < seconds:
                    await asyncio.sleep(seconds - silence)
                else:
                    await self._write(self._reply.keep_alive())

    async def _write(self, event: str) -> None:
        async with asyncio.timeout(self._settings.unread_seconds), self._sending:
            await self._send(_body(event))
            self._sent_at = time.monotonic()


def _body(text: str) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}


async def until_hang_up(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Await `work`, or cancel it and raise ClientDisconnect if the client disconnects.

    The request's body must already have been read.
    """
    working, hang_up = asyncio.create_task(work), asyncio.create_task(_wait_for_hang_up(receive))
    try:
        await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        hang_up.cancel()
        await asyncio.wait([working, hang_up])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
