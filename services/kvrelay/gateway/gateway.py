"""The request path that gRPC and HTTP share: a request in, deltas and a summary out."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import TypeVar

from kvrelay.core.errors import OverloadedError, UnavailableError
from kvrelay.core.limits import MAX_REQUEST_BYTES
from kvrelay.core.request import Chat, Image, Request
from kvrelay.gateway.admission import Admission
from kvrelay.gateway.answer import AnswerStream
from kvrelay.gateway.attempt import Ticket
from kvrelay.gateway.failover import Dispatch, Failover
from kvrelay.output.reader import AnswerReader
from kvrelay.prompt.prompter import Prompter
from kvrelay.rpc.calls import Calls
from kvrelay.rpc.errors import DrainingError, status_of
from kvrelay.rpc.logs import request_id, request_scope

logger = logging.getLogger(__name__)

T = TypeVar("T")
Input = Chat | str | tuple[int, ...]

# Up to this size, tokenizing costs less than the switch to a thread and back.
_INLINE_BYTES = 2048


class Gateway:
    """`calls` is the server's record of open requests, which a drain waits for."""

    def __init__(self, prompter: Prompter, dispatch: Dispatch, calls: Calls) -> None:
        self.prompter = prompter
        self.bundle = dispatch.bundle
        self.fleet = dispatch.fleet
        self.metrics = dispatch.metrics
        self.settings = dispatch.settings
        self._dispatch = dispatch
        self._calls = calls
        self._admission = Admission(self.settings.max_requests, self.settings.max_held_bytes)
        # Not the loop's own pool: large prompts must not hold up DNS, nor take every core.
        self._prompt_threads = ThreadPoolExecutor(2, "prompt")
        # Checking a constraint can take seconds, which other requests should not wait for.
        self._grammar_threads = ThreadPoolExecutor(2, "grammar")
        self.metrics.active.set_function(lambda: self._admission.active)

    @property
    def ready(self) -> bool:
        return not self._calls.draining and bool(self.fleet.decode.ready())

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Hold a place while a request's bytes arrive, so that an overload reads none of them."""
        try:
            with self._admission.place(0):
                yield
        except OverloadedError:
            self.metrics.requests.labels("resource_exhausted").inc()
            raise

    async def tokenize(self, input: Input) -> tuple[int, ...]:
        with self._admission.place(_size(input)):
            prompt = await _run(self._threads_for(input), partial(self.prompter.prompt, input))
        return prompt.token_ids

    @asynccontextmanager
    async def generate(
        self, request: Request, timeout: float | None = None
    ) -> AsyncIterator[AnswerStream]:
        """Begin an answer. Leaving the block stops it; any task may do the leaving.

        Entering returns only once a worker holds the prompt, so that a refusal or an overload is
        known before anything is streamed.
        """
        arrival = time.monotonic()
        with ExitStack() as scope:
            name = request_id() if request_id() != "-" else scope.enter_context(request_scope())
            ticket = Ticket(name, arrival, None if timeout is None else arrival + timeout)
            answers = scope.enter_context(self._recorded())
            if self._calls.draining:
                raise DrainingError("the gateway is shutting down")
            held = scope.enter_context(ExitStack())
            held.enter_context(self._admission.place(_size(request.input)))
            answer, tokens = await self._prepare(request, ticket)
            answers.append(answer)
            held.callback(tokens.close)
            scope.callback(asyncio.create_task(self._guard(answer, tokens, held)).cancel)
            await answer.start()
            yield answer

    async def _prepare(self, request: Request, ticket: Ticket) -> tuple[AnswerStream, Failover]:
        threads = self._grammar_threads if request.constraint else self._threads_for(request.input)
        job = await _run(threads, partial(self.prompter.resolve, request))
        self._dispatch.quarantine.check(job)
        tokens = Failover(job, ticket, self._dispatch)
        reader = AnswerReader(self.prompter, request)
        return AnswerStream(job, ticket, tokens, reader, self.metrics), tokens

    def _threads_for(self, input: Input) -> ThreadPoolExecutor | None:
        return None if _is_light(input) else self._prompt_threads

    async def _guard(self, answer: AnswerStream, tokens: Failover, held: ExitStack) -> None:
        """Take back what an answer holds when its reader stalls or a drain runs out of time."""
        try:
            async with self._calls.admit():
                tokens.abort(await answer.stall(self.settings.unread_seconds))
        except UnavailableError as error:
            tokens.abort(error)
        held.close()

    @contextmanager
    def _recorded(self) -> Iterator[list[AnswerStream]]:
        """Count and log how a request ends. The caller adds its answer, once there is one."""
        answers: list[AnswerStream] = []
        outcome = "cancelled"
        try:
            yield answers
        except Exception as error:
            outcome = status_of(error).code.name.lower()
            raise
        finally:
            if answers:
                outcome = answers[0].outcome or outcome
                logger.info("%s: %s", outcome, answers[0].account())
            self.metrics.requests.labels(outcome).inc()


async def _run(threads: ThreadPoolExecutor | None, work: Callable[[], T]) -> T:
    if threads is None:
        return work()
    return await asyncio.get_running_loop().run_in_executor(threads, work)


def _parts(input: Input) -> list[str | Image | tuple[int, ...]]:
    if isinstance(input, Chat):
        return [part for message in input.messages for part in message.parts]
    return [input]


def _size(input: Input) -> int:
    """Capped, so that a request too large on its own is refused as invalid and not as overload."""
    size = sum(len(part.data if isinstance(part, Image) else part) for part in _parts(input))
    return min(size, MAX_REQUEST_BYTES)


def _is_light(input: Input) -> bool:
    parts = _parts(input)
    plain = len(parts) <= 16 and not any(isinstance(part, Image) for part in parts)
    return plain and _size(input) <= _INLINE_BYTES
