"""The request path that gRPC and HTTP share: a request in, deltas and a summary out."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import TypeVar

from kvrelay.core.errors import UnavailableError
from kvrelay.core.job import Job, Prompt, Rules
from kvrelay.core.lanes import Lanes
from kvrelay.core.limits import MAX_REQUEST_BYTES
from kvrelay.core.request import Chat, Image, Request
from kvrelay.gateway.admission import Admission
from kvrelay.gateway.answer import AnswerStream
from kvrelay.gateway.attempt import Ticket
from kvrelay.gateway.failover import Dispatch, Failover
from kvrelay.gateway.scoring import ScoredPrompt, first_scored, scores_size, with_a_token_to_draw
from kvrelay.output.reader import AnswerReader
from kvrelay.prompt.checks import images_of, texts_of
from kvrelay.prompt.prompter import Input, Prompter
from kvrelay.prompt.tools.checks import texts_of_tools
from kvrelay.rpc.callers import current_caller
from kvrelay.rpc.calls import Calls
from kvrelay.rpc.errors import DrainingError, status_of
from kvrelay.rpc.logs import request_id, request_scope

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Up to this size, tokenizing costs less than the switch to a thread and back.
_INLINE_BYTES = 2048
_INLINE_PARTS = 16
# Ordinary headers and grammars take a tenth of this.
_QUICK_SECONDS = 0.2


class Gateway:
    """`calls` is the server's record of open requests, which a drain waits for."""

    def __init__(self, prompter: Prompter, dispatch: Dispatch, calls: Calls) -> None:
        self._prompter = prompter
        self.bundle = dispatch.bundle
        self.fleet = dispatch.fleet
        self.metrics = dispatch.metrics
        self.settings = dispatch.settings
        self.model_name = self.settings.served_model_name or self.bundle.model
        self._dispatch = dispatch
        self._calls = calls
        self.admission = Admission(self.settings.max_requests, self.settings.max_held_bytes)
        # Apart, since an image's header or a constraint can take seconds, and text should not wait.
        self._texts = Lanes("prompt")
        self._images = Lanes("image", quick_seconds=_QUICK_SECONDS)
        self._grammars = Lanes("grammar", quick_seconds=_QUICK_SECONDS)
        self.metrics.active.set_function(lambda: self.admission.active)

    @property
    def ready(self) -> bool:
        return not self._calls.draining and bool(self.fleet.decode.ready())

    @property
    def context(self) -> int:
        """What every decode worker serves, so that any of them can finish any answer."""
        return self.fleet.decode.least_context() or self._prompter.context

    @property
    def prompter(self) -> Prompter:
        return self._prompter.within(self.context)

    async def tokenize(self, input: Input, *, any_length: bool = False) -> tuple[int, ...]:
        work = partial(self.prompter.prompt, input, any_length=any_length)
        return (await self.work_on(input, work)).token_ids

    async def work_on(self, input: Input, work: Callable[[], T]) -> T:
        """Admit work that needs no worker, and do it where the size of its `input` belongs."""
        with self.admission.place(_size(input)):
            return await self._run(input, work)

    @asynccontextmanager
    async def generate(
        self, request: Request, timeout: float | None = None
    ) -> AsyncIterator[AnswerStream]:
        """Begin an answer. Leaving the block stops it; any task may do the leaving.

        Entering returns only once a worker holds the prompt, so that a refusal or an overload is
        known before anything is streamed.
        """
        async with self._admit(request, timeout, _request_size(request)) as (answer, _):
            await answer.start()
            yield answer

    @asynccontextmanager
    async def score(
        self, request: Request, start: int = 0, timeout: float | None = None
    ) -> AsyncIterator[ScoredPrompt]:
        """`generate`, with the prompt scored from `start` if `logprobs` is set.

        Here `max_tokens` may be 0, and then there is no answer to read.
        """
        arrival = time.monotonic()
        size, only = _size(request.input), request.max_tokens == 0
        size += scores_size(min(size, self.context), request.logprobs)
        request = with_a_token_to_draw(request)
        async with self._admit(request, timeout, size) as (answer, tokens):
            ids = tokens.prompt.token_ids
            tokens.score_prompt(first_scored(start, len(ids), request.logprobs), only=only)
            await answer.start()
            if only:
                await tokens.finish()
                answer.outcome = "scored"
                self.metrics.duration.observe(time.monotonic() - arrival)
            yield ScoredPrompt(ids, tokens.scores, tokens.starts[0], tokens.migrations, answer)

    @asynccontextmanager
    async def _admit(
        self, request: Request, timeout: float | None, size: int
    ) -> AsyncIterator[tuple[AnswerStream, Failover]]:
        arrival = time.monotonic()
        with ExitStack() as scope:
            name = request_id() if request_id() != "-" else scope.enter_context(request_scope())
            deadline = None if timeout is None else arrival + timeout
            ticket = Ticket(name, arrival, deadline, current_caller())
            answers = scope.enter_context(self._recorded())
            if self._calls.draining:
                raise DrainingError("the gateway is shutting down")
            held = scope.enter_context(ExitStack())
            held.enter_context(self.admission.place(size))
            answer, tokens = await self._prepare(request, ticket)
            answers.append(answer)
            held.callback(tokens.close)
            scope.callback(asyncio.create_task(self._guard(answer, tokens, held)).cancel)
            yield answer, tokens

    async def _prepare(self, request: Request, ticket: Ticket) -> tuple[AnswerStream, Failover]:
        prompt = None
        if request.constraint or (isinstance(request.input, Chat) and request.input.tools):
            # Rules can take seconds to compile, which a prompt that cannot fit need not wait for.
            rules, prompt = await self._run(request.input, partial(self._outset, request))
            await self._check_rules(rules)
        resolve = partial(self._resolve, request, prompt)
        job, reader = await self._run(request.input, resolve, len(request.prediction))
        self._dispatch.quarantine.check(job)
        budget = partial(self._max_tokens, request, len(job.prompt))
        tokens = Failover(job, ticket, self._dispatch, budget)
        return AnswerStream(job, ticket, tokens, reader, self.metrics), tokens

    def _outset(self, request: Request) -> tuple[list[Rules], Prompt]:
        return self.prompter.rules(request), self.prompter.fitting_prompt(request)

    def _resolve(self, request: Request, prompt: Prompt | None) -> tuple[Job, AnswerReader]:
        job = self.prompter.resolve(request, prompt)
        return job, AnswerReader(self.prompter, request, job)

    def _max_tokens(self, request: Request, prompt_length: int) -> int:
        return self.prompter.max_tokens(request, prompt_length)

    async def _check_rules(self, all_rules: list[Rules]) -> None:
        """Done ahead, so that resolving the request finds the verdict in the cache."""
        grammars = self.prompter.grammars
        for rules in all_rules:
            if not grammars.checks_at_once(rules):
                work = partial(grammars.check, rules)
                await asyncio.wrap_future(self._grammars.submit(rules.size, work))

    async def _run(self, input: Input, work: Callable[[], T], more_size: int = 0) -> T:
        parts, size = _parts(input), _size(input) + more_size
        if any(isinstance(part, Image) for part in parts):
            return await asyncio.wrap_future(self._images.submit(size, work))
        plain = not (isinstance(input, Chat) and (input.chat_template_kwargs or input.tools))
        if plain and len(parts) <= _INLINE_PARTS and size <= _INLINE_BYTES:
            return work()
        return await asyncio.wrap_future(self._texts.submit(size, work))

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
        failure = None
        try:
            yield answers
        except Exception as error:
            failure = error
            raise
        finally:
            outcome = status_of(failure).code.name.lower() if failure else "cancelled"
            if answers:
                outcome = answers[0].outcome or outcome
                logger.info("%s: %s", outcome, answers[0].account())
            if failure and not (answers and answers[0].started):
                self.metrics.count_failure(failure)
            else:
                self.metrics.requests.labels(outcome).inc()
            del failure  # or it would keep this frame, and so the request, in a cycle


def _parts(input: Input) -> list[str | Image | tuple[int, ...]]:
    if not isinstance(input, Chat):
        return [input]
    return [*texts_of(input), *images_of(input), *texts_of_tools(input.tools)]


def _request_size(request: Request) -> int:
    return min(_size(request.input) + len(request.prediction), MAX_REQUEST_BYTES)


def _size(input: Input) -> int:
    """Capped, so that a request too large on its own is refused as invalid and not as overload."""
    size = sum(len(part.data if isinstance(part, Image) else part) for part in _parts(input))
    return min(size, MAX_REQUEST_BYTES)
