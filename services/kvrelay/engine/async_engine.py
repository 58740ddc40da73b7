"""An engine for many asyncio tasks at once."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from kvrelay.core.config import BLOCK_SIZE
from kvrelay.core.errors import DamagedKVError, KvrelayError, OverloadedError, UnavailableError
from kvrelay.core.fairness import has_room
from kvrelay.core.handoff import PrefillResult, Region
from kvrelay.core.job import Job, Scores, Token
from kvrelay.engine.engine import Engine, Event
from kvrelay.engine.engine_thread import EngineThread
from kvrelay.engine.sequence import Goal, Sequence
from kvrelay.kv.pool import blocks_for

# A sequence rests while this many of its tokens are unread, which bounds a slow reader's queue.
MAX_UNREAD_TOKENS = 256
_LAST_CHUNK_BLOCKS = 3  # the most that a chunk of the default size lies in


@dataclass(frozen=True)
class EngineStatus:
    """Gauges, then counters since the start. `active` includes `waiting`."""

    active: int
    waiting: int
    blocks_in_use: int
    blocks_cached: int
    blocks_total: int
    pending_positions: int
    prompt_positions: int
    generated_tokens: int
    cached_positions: int
    images_encoded: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int


class AsyncEngine:
    """Every change to a sequence is a command that the engine's thread runs between steps.

    Commands keep their order, so a write can never land in a block that was already given back.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._scheduler = engine.scheduler
        self._loop = asyncio.get_running_loop()
        self._thread = EngineThread(engine, self._after_step, self._after_death)
        self._inboxes: dict[Sequence, asyncio.Queue[int | Scores | Token | KvrelayError]] = {}
        self._cached_positions = 0
        self._dead = False

    async def __aenter__(self) -> Self:
        self.engine.errands.wake = self._wake
        self._thread.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._fail_all()
        await asyncio.to_thread(self._thread.stop, timeout=5)
        self.engine.errands.wake = None

    def healthy(self, hang_seconds: float) -> bool:
        """False once the engine has died, and while one step has taken this long."""
        return not self._dead and self._thread.healthy(hang_seconds)

    def status(self) -> EngineStatus:
        engine, scheduler = self.engine, self._scheduler
        held = scheduler.waiting + scheduler.running
        return EngineStatus(
            active=len(held),
            waiting=len(scheduler.waiting),
            blocks_in_use=scheduler.allocator.in_use,
            blocks_cached=scheduler.allocator.cached,
            blocks_total=scheduler.allocator.total,
            pending_positions=sum(scheduler.cost(s) for s in held if s.sampler is None),
            prompt_positions=engine.counters.prompt_positions,
            generated_tokens=engine.counters.generated_tokens,
            cached_positions=self._cached_positions,
            images_encoded=engine.images.images_encoded,
            preemptions=engine.counters.preemptions,
            drafted_tokens=engine.counters.drafted_tokens,
            accepted_tokens=engine.counters.accepted_tokens,
        )

    def cached_positions(self, block_keys: Iterable[bytes]) -> int:
        return len(self._scheduler.allocator.index.match(block_keys)) * BLOCK_SIZE

    @asynccontextmanager
    async def reserve(
        self, job: Job, age: float = 0.0, caller: str = ""
    ) -> AsyncIterator[Sequence]:
        """Wait for blocks for the whole prompt. However the block is left, they come back."""
        if self._dead:
            raise _stopped()
        # The scheduler has the last word, but would not give it until the current step ends.
        held = Counter(sequence.caller for sequence in self._inboxes)
        if not has_room(held, caller, self._scheduler.capacity):
            raise OverloadedError(f"the worker is full: it holds {len(self._inboxes)} requests")
        sequence = self.engine.sequence(job, age, caller)
        self._inboxes[sequence] = asyncio.Queue()
        try:
            await self._prepare(sequence)
            self._thread.submit(lambda: self._add(sequence))
            await self._next(sequence)
            self._cached_positions += sequence.cached
            yield sequence
        finally:
            del self._inboxes[sequence]
            self._thread.submit(lambda: self._scheduler.remove(sequence))

    async def prefill(self, sequence: Sequence) -> AsyncIterator[int]:
        """Compute the prompt here, yielding the count of filled positions after each chunk."""
        self._set_goal(sequence, Goal.PREFILL)
        filled = 0
        while filled < sequence.length:
            if isinstance(event := await self._next(sequence), int):
                yield (filled := event)

    async def score(self, sequence: Sequence) -> AsyncIterator[Scores]:
        """`prefill` for a job with `score_from`, yielding each chunk's scores."""
        self._set_goal(sequence, Goal.PREFILL)
        while (event := await self._next(sequence)) != sequence.length:
            if isinstance(event, Scores):
                yield event

    def read_kv(self, sequence: Sequence, region: Region, start: int, count: int) -> memoryview:
        """Positions that `prefill` has reported. The engine does not write to them again.

        The result may be the pool's own memory: copy it before the reservation ends.
        """
        return self.engine.pool.view(_blocks(sequence, region), start, count)

    def result(self, sequence: Sequence) -> PrefillResult:
        return self.engine.result(sequence)

    def expect_kv(self, sequence: Sequence) -> None:
        """Before any `write_kv`. Makes the last writes cheap, since no computing overlaps them."""

        def fault_in() -> None:
            unwritten = sequence.blocks[blocks_for(sequence.cached) :]
            for block in unwritten[-_LAST_CHUNK_BLOCKS:]:
                self.engine.pool.fault_in(block)

        self._while_held(sequence, fault_in)

    def write_kv(self, sequence: Sequence, region: Region, start: int, data: bytes) -> None:
        """Store relayed positions. Cached ones are shared, and cannot be overwritten."""
        count, rest = divmod(len(data), self.engine.bundle.config.text.kv_bytes_per_position)
        first, stop = (sequence.cached, sequence.length)
        if region is Region.CROSS:
            first, stop = 0, sequence.cross_length
        if rest or not first <= start < start + count <= stop:
            raise DamagedKVError(
                f"{len(data)} bytes of KV at {start} do not fit positions {first} to {stop}"
            )
        self._while_held(
            sequence, lambda: self.engine.pool.write(_blocks(sequence, region), start, data)
        )

    def accept(self, sequence: Sequence, result: PrefillResult) -> None:
        """Say that every position has been written and verified."""
        self.engine.check_result(sequence, result)
        self._while_held(sequence, lambda: self.engine.accept(sequence, result))

    async def generate(self, sequence: Sequence) -> AsyncIterator[Token]:
        """The rest of the answer. Positions that are not yet filled are computed here first."""
        self._set_goal(sequence, Goal.GENERATE)
        while True:
            token = await self._next(sequence)
            if sequence.paused and self._inboxes[sequence].qsize() < MAX_UNREAD_TOKENS // 2:
                sequence.paused = False
                self._wake()
            if isinstance(token, Token):
                yield token
                if token.finish_reason:
                    return

    async def _prepare(self, sequence: Sequence) -> None:
        """Do on other threads what the engine's would do at its first need."""
        job = sequence.job
        if images := job.prompt.images:
            await asyncio.to_thread(lambda: [image.digest for image in images])
        for rules in job.rules:
            grammars = self.engine.grammars
            if (grammar := grammars.compiled(rules)) is None:
                work = partial(grammars.compile, rules)
                compiling = self.engine.errands.start("grammars", rules.size, work)
                grammar = await asyncio.wrap_future(compiling)
            sequence.grammars[rules] = grammar

    def _wake(self) -> None:
        self._thread.submit(lambda: None)

    async def _next(self, sequence: Sequence) -> int | Scores | Token:
        event = await self._inboxes[sequence].get()
        if isinstance(event, KvrelayError):
            raise event
        return event

    def _set_goal(self, sequence: Sequence, goal: Goal) -> None:
        self._thread.submit(lambda: setattr(sequence, "goal", goal))

    def _while_held(self, sequence: Sequence, command: Callable[[], None]) -> None:
        """A preempted sequence has no blocks. Its owner finds out at its next wait."""
        self._thread.submit(lambda: command() if sequence.blocks else None)

    def _deliver(self, events: list[Event]) -> None:
        for sequence, event in events:
            if (inbox := self._inboxes.get(sequence)) is not None:
                inbox.put_nowait(event)
                if inbox.qsize() >= MAX_UNREAD_TOKENS and isinstance(event, Token):
                    sequence.paused = True

    def _fail_all(self) -> None:
        self._dead = True
        self._deliver([(sequence, _stopped()) for sequence in self._inboxes])

    # The rest runs on the engine's thread.

    def _add(self, sequence: Sequence) -> None:
        self._post([(admitted, admitted.cached) for admitted in self._scheduler.admit()])
        try:
            self._post([(admitted, admitted.cached) for admitted in self._scheduler.add(sequence)])
        except OverloadedError as error:
            self._post([(sequence, error)])

    def _after_step(self, events: list[Event]) -> None:
        for sequence, event in events:
            # A finished answer must not keep its blocks for as long as its reader takes.
            if isinstance(event, Token) and event.finish_reason:
                self._scheduler.remove(sequence)
        self._post(events + [(admitted, admitted.cached) for admitted in self._scheduler.admit()])

    def _after_death(self) -> None:
        self._call_on_loop(self._fail_all)

    def _post(self, events: list[Event]) -> None:
        if events:
            self._call_on_loop(lambda: self._deliver(events))

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._loop.call_soon_threadsafe(callback)


def _blocks(sequence: Sequence, region: Region) -> list[int]:
    return sequence.cross_blocks if region is Region.CROSS else sequence.blocks


def _stopped() -> UnavailableError:
    return UnavailableError("the worker's engine has stopped")
