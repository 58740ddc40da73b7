"""The request path that gRPC and HTTP share: a request in, deltas and a summary out."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

from kvrelay.core.errors import UnavailableError
from kvrelay.core.executor import FairExecutor
from kvrelay.core.job import Job, Prompt, Rules
from kvrelay.core.limits import MAX_REQUEST_BYTES
from kvrelay.core.request import Chat, Image, Infill, Request
from kvrelay.gateway.admission import Admission
from kvrelay.gateway.answer import AnswerStream, ReaderState, ResumePoint, digest_of, replay
from kvrelay.gateway.attempt import RequestInfo
from kvrelay.gateway.base import INLINE_BYTES, BaseGateway
from kvrelay.gateway.failover import Failover, GatewayState
from kvrelay.gateway.metrics import outcome_of
from kvrelay.gateway.offload import run_in
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.gateway.scoring import ScoredPrompt, first_scored, scores_size, with_a_token_to_draw
from kvrelay.output.reader import AnswerReader
from kvrelay.prompt.checks import check_token_ids, images_of, texts_of
from kvrelay.prompt.inputs import Part
from kvrelay.prompt.prompter import Input, Prompter
from kvrelay.prompt.tools import texts_of_tools
from kvrelay.rpc.calls import CallTracker, current_key
from kvrelay.rpc.errors import DrainingError
from kvrelay.rpc.logs import request_id, request_scope
from kvrelay.rpc.tracing import span
from kvrelay.v1.worker_pb2 import Started

T = TypeVar("T")
# Any input whose size admission can be charged for.
Contents = Input | Prompt | list[Part]

_INLINE_PARTS = 16
# The time slice for reading an image's header or compiling a grammar: ten times the usual need.
_QUICK_SECONDS = 0.2
_REPLAY_BYTES = 32  # replaying one token costs as much as tokenizing this much text
_MAX_RESUMES = 2**32 - 1


class Gateway(BaseGateway):
    """Admits, prepares and runs one model's requests to generate. `adapter` is a digest, or ""."""

    def __init__(
        self,
        name: str,
        adapter: str,
        prompter: Prompter,
        state: GatewayState,
        admission: Admission,
        calls: CallTracker,
    ) -> None:
        super().__init__(name, state, admission, calls)
        self.adapter = adapter
        self._prompter = prompter
        # Separate executors, so that text never waits for an image or grammar that takes seconds.
        self._images = FairExecutor("image", quick_seconds=_QUICK_SECONDS)
        self._grammars = FairExecutor("grammar", quick_seconds=_QUICK_SECONDS)

    @property
    def ready(self) -> bool:
        return not self._calls.draining and bool(self.fleet.decode.ready())

    @property
    def context(self) -> int:
        """The shortest context of any decode worker, so that each of them can finish any answer."""
        whole = self._prompter.context
        return min(self.fleet.decode.least_context() or whole, whole)

    @property
    def prompter(self) -> Prompter:
        return self._prompter.within(self.context)

    @property
    def tenant(self) -> str:
        """The tenant whose caches the current request uses. --shared-cache has only one."""
        return "" if self.settings.shared_cache else current_key()

    def receipt_for(self, requests: Sequence[Request]) -> ReceiptWriter:
        """Begin the receipt of a reply. Pass it to `generate` or `score` with each request."""
        model = self.model_name, self.bundle.serving_fingerprint, self.adapter
        return ReceiptWriter(requests, *model, self._prompter, self._offered_numerics)

    def max_tokens(self, request: Request, prompt_length: int, receipt: ReceiptWriter) -> int:
        """How long an answer may be, in the context that is served now or that its receipt has."""
        prompter = receipt.prompter(self.context)
        most = prompter.max_tokens(request, prompt_length)
        receipt.add_limit(most, prompter.context)
        return most

    async def tokenize(
        self, input: Input, *, any_length: bool = False, receipt: ReceiptWriter | None = None
    ) -> tuple[int, ...]:
        prompter = receipt.prompter(self.context) if receipt else self.prompter
        work = partial(prompter.prompt, input, any_length=any_length, tenant=self.tenant)
        return (await self.work_on(input, work)).token_ids

    async def work_on(self, input: Contents, work: Callable[[], T]) -> T:
        """Admit and run work that needs no worker: inline if `input` is small, or on a thread."""
        with self.admission.place(_size(input)):
            return await self._run(input, work)

    @asynccontextmanager
    async def generate(
        self,
        request: Request,
        timeout: float | None = None,
        prompt: Prompt | None = None,
        resume: ResumePoint | None = None,
        receipt: ReceiptWriter | None = None,
    ) -> AsyncIterator[AnswerStream]:
        """Begin an answer. Leaving the block stops it; any task may do the leaving.

        Entering returns only once a worker holds the prompt, so that a refusal or an overload is
        known before anything is streamed. A `prompt` takes the place of the request's input.
        """
        size = min(_size(prompt or request.input) + len(request.prediction), MAX_REQUEST_BYTES)
        async with self._admit(request, timeout, size, prompt, resume, receipt) as (answer, _):
            await answer.start(counts_prompt=_is_first_choice(request))
            if resume:
                self.metrics.resumes.inc()
            yield answer

    @asynccontextmanager
    async def prefill(self, prompt: Prompt, timeout: float | None) -> AsyncIterator[Started]:
        """Get a prompt's KV into a decode worker's cache. The request ends with the block."""
        request = Request((), max_tokens=1)  # the least that a worker does
        async with self._admit(request, timeout, _size(prompt), prompt) as (answer, tokens):
            await answer.start()
            await tokens.next()
            await tokens.finish()
            yield tokens.starts[-1]
            answer.outcome = "prefilled"

    @asynccontextmanager
    async def score(
        self,
        request: Request,
        start: int = 0,
        timeout: float | None = None,
        receipt: ReceiptWriter | None = None,
    ) -> AsyncIterator[ScoredPrompt]:
        """`generate`, with the prompt scored from `start` if `logprobs` is set.

        Here `max_tokens` may be 0, and then there is no answer to read.
        """
        arrival = time.monotonic()
        size, only = _size(request.input), request.max_tokens == 0
        size += scores_size(min(size, self.context), request.logprobs)
        request = with_a_token_to_draw(request)
        async with self._admit(request, timeout, size, receipt=receipt) as (answer, tokens):
            ids = tokens.prompt.token_ids
            tokens.score_prompt(first_scored(start, len(ids), request.logprobs), only=only)
            await answer.start(counts_prompt=_is_first_choice(request))
            if only:
                await tokens.finish()
                answer.outcome = "scored"
                self.metrics.duration.observe(time.monotonic() - arrival)
            yield ScoredPrompt(ids, tokens.scores, answer)

    @asynccontextmanager
    async def _admit(
        self,
        request: Request,
        timeout: float | None,
        size: int,
        prompt: Prompt | None = None,
        resume: ResumePoint | None = None,
        receipt: ReceiptWriter | None = None,
    ) -> AsyncIterator[tuple[AnswerStream, Failover]]:
        arrival, request = time.monotonic(), replace(request, tenant=self.tenant)
        receipt = receipt or self.receipt_for([request])
        with ExitStack() as scope:
            name = request_id() if request_id() != "-" else scope.enter_context(request_scope())
            deadline = None if timeout is None else arrival + timeout
            info = RequestInfo(name, arrival, deadline)
            answers = scope.enter_context(self._recorded())
            if self._calls.draining:
                raise DrainingError("the gateway is shutting down")
            held = scope.enter_context(ExitStack())
            held.enter_context(self.admission.place(size))
            with span("prepare", resumed_tokens=len(resume.token_ids) if resume else None):
                answer, tokens = await self._prepare(request, info, prompt, resume, receipt)
            answers.append(answer)
            held.callback(tokens.close)
            scope.callback(asyncio.create_task(self._guard(answer, tokens, held)).cancel)
            yield answer, tokens

    async def _prepare(
        self,
        request: Request,
        info: RequestInfo,
        prompt: Prompt | None,
        resume: ResumePoint | None,
        receipt: ReceiptWriter,
    ) -> tuple[AnswerStream, Failover]:
        request = receipt.restored(request)
        contents = prompt or request.input
        if request.constraint or (isinstance(request.input, Chat) and request.input.tools):
            # Rules can take seconds to compile, which a prompt that cannot fit need not wait for.
            rules, prompt = await self._run(
                contents, partial(self._rules_and_prompt, request, prompt, receipt)
            )
            await self._check_rules(rules)
        more = len(request.prediction) + (len(resume.token_ids) * _REPLAY_BYTES if resume else 0)
        job, reading = await self._run(
            contents, partial(self._resolve, request, prompt, resume, receipt), more
        )
        job = replace(job, priority=info.account.priority)
        self._state.quarantine.check(job)
        tokens = self._tokens_of(request, job, info, receipt)
        tokens.numerics = (resume and resume.numerics) or None
        return AnswerStream(job, info, tokens, reading, self.metrics, receipt), tokens

    # `kvrelay verify` replaces the next two, to compute tokens in its own process.

    def _tokens_of(
        self, request: Request, job: Job, info: RequestInfo, receipt: ReceiptWriter
    ) -> Failover:
        state, fleet = self._state, self.fleet
        if given := receipt.given:
            alike = fleet.where(lambda it: it.numerics == given.numerics and it in fleet.workers)
            state = replace(state, fleet=alike)
        budget = partial(self.max_tokens, request, len(job.prompt), receipt)
        return Failover(job, info, state, budget)

    def _offered_numerics(self) -> set[str]:
        return {worker.numerics for worker in self.fleet.decode.answering()}

    def _rules_and_prompt(
        self, request: Request, prompt: Prompt | None, receipt: ReceiptWriter
    ) -> tuple[list[Rules], Prompt]:
        prompter = receipt.prompter(self.context)
        return prompter.rules(request), prompter.fitting_prompt(request, prompt)

    def _resolve(
        self,
        request: Request,
        prompt: Prompt | None,
        resume: ResumePoint | None,
        receipt: ReceiptWriter,
    ) -> tuple[Job, ReaderState]:
        prompter = receipt.prompter(self.context)
        job = prompter.resolve(request, prompt)
        receipt.add_job(job)
        receipt.add_limit(job.max_tokens, prompter.context)
        job = replace(job, prompt=replace(job.prompt, adapter=self.adapter))
        reader = AnswerReader(self.prompter, request, job)
        assert job.sampling.seed is not None
        point = ResumePoint(
            job.sampling.seed, digest=digest_of(request, job, self.bundle.fingerprint)
        )
        if resume is None:
            return job, ReaderState(reader, [], point)
        check_token_ids(resume.token_ids, self.prompter.vocab_size, "the resume point")
        earlier = replay(resume, point.digest, job, reader)
        point = replace(point, resumes=min(resume.resumes + 1, _MAX_RESUMES))
        return replace(job, generated=resume.token_ids), ReaderState(reader, earlier, point)

    async def _check_rules(self, all_rules: list[Rules]) -> None:
        """Compile the grammars on their own executor, so that `_resolve` finds them cached."""
        grammars, tenant = self.prompter.grammars, self.tenant
        for rules in all_rules:
            if not grammars.checks_at_once(rules, tenant):
                await run_in(self._grammars, rules.size, partial(grammars.check, rules, tenant))

    async def _run(self, input: Contents, work: Callable[[], T], more_size: int = 0) -> T:
        parts, size = _parts(input), _size(input) + more_size
        if any(isinstance(part, Image) for part in parts):
            return await run_in(self._images, size, work)
        plain = not (isinstance(input, Chat) and (input.chat_template_kwargs or input.tools))
        if plain and len(parts) <= _INLINE_PARTS and size <= INLINE_BYTES:
            return work()
        return await run_in(self._texts, size, work)

    async def _guard(self, answer: AnswerStream, tokens: Failover, held: ExitStack) -> None:
        """Free an answer's resources when its client stops reading or a drain times out."""
        try:
            async with self._calls.admit():
                tokens.abort(await answer.stall(self.settings.unread_seconds))
        except UnavailableError as error:
            tokens.abort(error)
        held.close()

    @contextmanager
    def _recorded(self) -> Iterator[list[AnswerStream]]:
        """Count how a request ends. The caller adds its answer, once there is one."""
        answers: list[AnswerStream] = []
        failure = None
        try:
            yield answers
        except Exception as error:
            failure = error
            raise
        finally:
            outcome = outcome_of(failure) if failure else "cancelled"
            if answers:
                outcome = answers[0].outcome or outcome
            if failure and not (answers and answers[0].started):
                self.metrics.shared.count_failure(failure)
            else:
                self.metrics.shared.count_outcome(outcome)
            del failure  # breaks a reference cycle that would keep the request in memory


def _is_first_choice(request: Request) -> bool:
    return request.shared_prompt is None or request.sampling.choice_index == 0


def _parts(input: Contents) -> list[Part]:
    if isinstance(input, list):
        return input
    if isinstance(input, Prompt):
        return [input.token_ids, *(placed.image for placed in input.images)]
    if isinstance(input, Infill):
        return [input.prefix, input.suffix]
    if not isinstance(input, Chat):
        return [input]
    return [*texts_of(input), *images_of(input), *texts_of_tools(input.tools)]


def _size(input: Contents) -> int:
    """The input's size, capped so that an oversized request is refused as invalid, not overload."""
    size = sum(len(part.data if isinstance(part, Image) else part) for part in _parts(input))
    return min(size, MAX_REQUEST_BYTES)
