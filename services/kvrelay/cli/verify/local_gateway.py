"""A gateway whose tokens come from an engine in the same process, guided by a saved answer."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kvrelay.cli.verify.answers import Choice
from kvrelay.cli.verify.drafting import SavedDrafter, SavedSpeculator, as_written
from kvrelay.core.errors import PreemptedError, UnavailableError
from kvrelay.core.job import FinishReason, Job, Token
from kvrelay.core.request import Request
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.gateway import raw_tokens
from kvrelay.gateway.attempt import RequestInfo
from kvrelay.gateway.failover import Failover, GatewayState
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.http.openai.chat_options import shown
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.output.reader import AnswerReader
from kvrelay.prompt.prompter import Prompter
from kvrelay.rpc.worker_messages import decode_request, job_from_proto
from kvrelay.v1.worker_pb2 import Started

_TOKENS_PAST_A_DEPARTURE = 6  # enough to show what the model gives there


class Follower:
    """Reads one answer as it is computed, to end it soon after it departs from the saved one.

    `calls` has the name and the arguments of each call so far, whole or not.
    """

    def __init__(self, saved: Choice, prompter: Prompter, request: Request, job: Job) -> None:
        if request.echo:
            ids = job.prompt.token_ids
            echoed = (
                request.input
                if isinstance(request.input, str)
                else raw_tokens.decode(prompter, ids)
            )
            saved = replace(saved, text=saved.text[len(echoed) :])
        self.drafter = SavedDrafter(as_written(saved, job), prompter.tokenizer, prompter.vocab_size)
        self.calls: list[tuple[str, str]] = []
        self._saved, self._request = saved, request
        self._reader = AnswerReader(prompter, request, job)
        self._reasoning = self._text = 0  # characters so far
        self._past = 0  # tokens since the departure

    @property
    def has_ended(self) -> bool:
        return self._reader.finish_reason is not None

    def read(self, token: Token) -> Token:
        """The token, made the answer's last if there is no more to learn."""
        if self._past >= _TOKENS_PAST_A_DEPARTURE and not token.finish_reason:
            token = replace(token, finish_reason=FinishReason.LENGTH)
        delta, saved = shown(self._reader.read(token), self._request), self._saved
        follows = saved.reasoning.startswith(delta.reasoning, self._reasoning)
        follows = follows and saved.text.startswith(delta.text, self._text)
        self._past += bool(self._past or not follows)
        self._reasoning += len(delta.reasoning)
        self._text += len(delta.text)
        for piece in delta.tool_calls:
            name, arguments = (piece.name, "") if piece.id else self.calls.pop()
            self.calls.append((name, arguments + piece.arguments))
        return token


@dataclass
class Replay:
    """The saved choices of the line that is being answered, and a follower for each that began."""

    saved: list[Choice]
    followers: dict[object, Follower] = field(default_factory=dict)  # in the choices' order
    on_token: Callable[[], None] = lambda: None


# The HTTP routes lie between a line and its answers, and know nothing of saved ones.
current_replay: ContextVar[Replay] = ContextVar("replay")


class LocalGateway(Gateway):
    def __init__(self, engine: AsyncEngine, speculator: SavedSpeculator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._engine, self._speculator = engine, speculator

    @property
    def context(self) -> int:
        return self._engine.engine.context

    def _offered_numerics(self) -> set[str]:
        return {self._engine.engine.numerics}

    def _tokens_of(
        self, request: Request, job: Job, info: RequestInfo, receipt: ReceiptWriter
    ) -> Failover:
        replay, key = current_replay.get(), (request.shared_prompt, request.sampling.choice_index)
        index = [*replay.followers, key].index(key)
        saved = replay.saved[index] if index < len(replay.saved) else Choice()
        follower = replay.followers[key] = Follower(saved, self.prompter, request, job)
        budget = partial(self.max_tokens, request, len(job.prompt), receipt)
        local = self._engine, self._speculator, follower, replay.on_token
        return _LocalTokens(job, info, self._state, budget, *local)


class _LocalTokens(Failover):
    """One answer's tokens. The only fault to recover from here is a preemption."""

    def __init__(
        self,
        job: Job,
        info: RequestInfo,
        state: GatewayState,
        budget: Callable[[], int],
        engine: AsyncEngine,
        speculator: SavedSpeculator,
        follower: Follower,
        on_token: Callable[[], None],
    ) -> None:
        super().__init__(job, info, state, budget)
        self._engine, self._speculator = engine, speculator
        self._follower, self._on_token = follower, on_token
        self._computed: list[int] = []  # which runs ahead of `generated`
        self._events: asyncio.Queue[Token | Exception | None] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._job = replace(self._job, max_tokens=self._budget())
        self.numerics = self._engine.engine.numerics
        self._task = asyncio.create_task(self._compute())
        await self._event()

    async def next(self) -> Token:
        token = await self._event()
        assert token is not None
        self.generated.append(token.id)
        return token

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._events.put_nowait(self._aborted or UnavailableError("the answer was closed"))

    async def _event(self) -> Token | None:
        """None says that the answer has begun."""
        if isinstance(event := await self._events.get(), Exception):
            raise event
        return event

    async def _compute(self) -> None:
        try:
            while True:
                with suppress(PreemptedError):
                    return await self._compute_from_here()
        except Exception as error:
            self._events.put_nowait(error)

    async def _compute_from_here(self) -> None:
        job = replace(self._job, generated=tuple(self._computed), score_from=self._score_from)
        # As a worker would get it, with each number rounded as on the wire.
        job = job_from_proto(decode_request(job, self._state.bundle.serving_fingerprint))
        async with self._engine.reserve(job, time.monotonic() - self._info.arrival) as sequence:
            self._speculator.saved[sequence] = self._follower.drafter
            if job.score_from:
                async for scores in self._engine.score(sequence):
                    self.scores += scores.positions
            if not self.starts:
                self.starts.append(Started())
                self._events.put_nowait(None)
            if not job.max_tokens:
                return
            async for token in self._engine.generate(sequence):
                self._computed.append(token.id)
                self._events.put_nowait(self._follower.read(token))
                self._on_token()
                if self._follower.has_ended:
                    return
