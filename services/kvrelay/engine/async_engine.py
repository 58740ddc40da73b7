"""An engine for many asyncio tasks at once, and the one thread that runs it."""

import asyncio
import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Self

from kvrelay.core.block_keys import shared_blocks
from kvrelay.core.cache_layout import BLOCK_SIZE, NO_BLOCK, blocks_for
from kvrelay.core.errors import (
    DamagedKVError,
    KvrelayError,
    OverloadedError,
    PreemptedError,
    StuckError,
    UnavailableError,
)
from kvrelay.core.fairness import has_room
from kvrelay.core.job import Job, PrefillResult, Scores, Token
from kvrelay.engine.cache.disk import DiskTier
from kvrelay.engine.engine import Engine, EngineStatus, Event
from kvrelay.engine.sequence import Sequence, SequenceStatus
from kvrelay.engine.virtual_tokens import LOOK_AGAIN_SECONDS

Command = Callable[[], None]

# A sequence rests while this many of its tokens are unread, which bounds a slow reader's queue.
MAX_UNREAD_TOKENS = 256
_LAST_CHUNK_BLOCKS = 3  # the most that a chunk of the default size lies in

logger = logging.getLogger(__name__)


class AsyncEngine:
    """Only one thread touches the engine, which therefore needs no locks.

    Every change to a sequence is a command that this thread runs between steps. Commands keep
    their order, so a write can never land in a block that was already given back.
    """

    def __init__(self, engine: Engine, disk: DiskTier | None = None) -> None:
        self.engine = engine
        self.disk = disk
        self.dead = False
        self._scheduler, self._cache = engine.scheduler, engine.cache
        self._loop = asyncio.get_running_loop()
        self._inboxes: dict[Sequence, asyncio.Queue[int | Scores | Token | KvrelayError]] = {}
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._busy_since: float | None = None
        # A daemon, so that a hang in native code cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    async def __aenter__(self) -> Self:
        self.engine.background.wake = self._wake
        if self.disk:
            self.disk.start()
        self._thread.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._fail_all()
        self._wake()
        await asyncio.to_thread(self._thread.join, timeout=5)
        if self.disk:
            await asyncio.to_thread(self.disk.stop, timeout=2)
        self.engine.background.wake = None

    def healthy(self, hang_seconds: float) -> bool:
        """False once the engine has died, and while one step has taken this long."""
        since = self._busy_since
        is_hung = since is not None and time.monotonic() - since >= hang_seconds
        return self._thread.is_alive() and not (self.dead or is_hung)

    def fail_stuck_requests(self) -> None:
        """During a hang, end the suspects: the prompts in the step, or else its only answer."""
        plan = self.engine.plan
        stepping = [s for s, _ in plan.work] + ([plan.encode] if plan.encode else [])
        prompts = [sequence for sequence in stepping if sequence.sampler is None]
        error = "the worker's engine got stuck while it worked on this request"
        self._deliver(
            [(s, StuckError(error)) for s in (stepping if len(stepping) == 1 else prompts)]
        )

    def status(self) -> EngineStatus:
        return self.engine.status()

    def coming_positions(self, block_keys: list[bytes]) -> int:
        """The most positions that a prompt shares with one that is not yet computed.

        Those of low priority do not count, since they may be paused for ever.
        """
        shared = (
            (shared_blocks(block_keys, s.block_keys) * BLOCK_SIZE, s.num_computed_tokens)
            for s in self._inboxes
            if not s.low
        )
        return max((count for count, filled in shared if count > filled), default=0)

    def protect(self, block_keys: list[bytes], owner: str) -> None:
        self._commands.put(lambda: self._cache.allocator.protect(block_keys, owner))

    def unprotect(self, block_keys: list[bytes]) -> None:
        self._commands.put(lambda: self._cache.allocator.unprotect(block_keys))

    @asynccontextmanager
    async def reserve(
        self, job: Job, age: float = 0.0, caller: str = ""
    ) -> AsyncIterator[Sequence]:
        """Wait until the job has its blocks. They are given back however the context is left."""
        if self.dead:
            raise _stopped()
        # The scheduler has the last word, but would not give it until the current step ends.
        held = Counter(s.caller for s in self._inboxes if s.low == job.priority.low)
        if not has_room(held, caller, self._scheduler.capacity):
            raise OverloadedError(f"the worker is full: it holds {len(self._inboxes)} requests")
        sequence = self.engine.sequence(job, age, caller)
        self._inboxes[sequence] = asyncio.Queue()
        try:
            await self._prepare(sequence)
            self._commands.put(lambda: self._add(sequence))
            if not sequence.low:
                self.engine.interrupt.set()
            await self._next(sequence)
            if self.disk:
                await self.disk.restore(sequence, partial(self._call, sequence))
            yield sequence
        finally:
            del self._inboxes[sequence]
            self._commands.put(lambda: self._scheduler.remove(sequence))

    async def catch_up(self, sequence: Sequence) -> None:
        """Before a prompt is begun, take what has entered the cache since it got its blocks."""
        await self._call(sequence, partial(self._cache.catch_up, sequence))

    async def prefill(self, sequence: Sequence) -> AsyncIterator[int]:
        """Compute the prompt here, yielding the count of computed positions after each chunk."""
        self._set_status(sequence, SequenceStatus.PREFILLING)
        filled = 0
        while filled < sequence.length:
            if isinstance(event := await self._next(sequence), int):
                yield (filled := event)

    async def score(self, sequence: Sequence) -> AsyncIterator[Scores]:
        """`prefill` for a job with `score_from`, yielding each chunk's scores."""
        self._set_status(sequence, SequenceStatus.PREFILLING)
        while (event := await self._next(sequence)) != sequence.length:
            if isinstance(event, Scores):
                yield event

    def read_kv(self, sequence: Sequence, group: int, start: int, count: int) -> memoryview:
        """Slots of a handoff that `prefill` has reported as computed. They never change again.

        The result may be the pool's own memory: copy it, and then call `require_held`.
        """
        tables = sequence.block_tables
        self.require_held(sequence)
        return self.engine.pool.read(group, tables[group], start, count)

    def require_held(self, sequence: Sequence) -> None:
        """Raises if the sequence has been preempted: its blocks may hold another request's KV."""
        if not sequence.block_tables:
            raise PreemptedError("the KV pool is full, and other requests hold its blocks")

    def expect_kv(self, sequence: Sequence) -> None:
        """Call this before any `write_kv`. The sequence can then no longer compute its prompt."""
        self._while_held(sequence, partial(self._prepare_for_handoff, sequence))

    def write_kv(self, sequence: Sequence, group: int, start: int, data: bytes) -> None:
        """Store relayed slots. Cached ones are shared, and cannot be overwritten."""
        count, rest = divmod(len(data), self.engine.layout.groups[group].slot_bytes)
        slots = self._cache.handoff_slots(sequence, sequence.num_cached_tokens)[group]
        if rest or not slots.start <= start < start + count <= slots.stop:
            raise DamagedKVError(
                f"{len(data)} bytes of KV at {start} do not fit positions {slots.start} to "
                f"{slots.stop}"
            )
        write = self.engine.pool.write
        self._while_held(sequence, lambda: write(group, sequence.block_tables[group], start, data))

    def accept(self, sequence: Sequence, result: PrefillResult) -> None:
        """Say that every position has been written and verified."""
        self.engine.check_result(sequence, result)
        self._while_held(sequence, lambda: self.engine.accept(sequence, result))

    async def generate(self, sequence: Sequence) -> AsyncIterator[Token]:
        """The rest of the answer. Positions that are still missing are computed here first."""
        self._set_status(sequence, SequenceStatus.GENERATING)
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
            grammars, tenant = self.engine.grammars, job.prompt.tenant
            if (grammar := grammars.compiled(rules, tenant)) is None:
                work = partial(grammars.compile, rules, tenant)
                compiling = self.engine.background.start(
                    "grammars", rules.size, work, sequence.caller
                )
                grammar = await asyncio.wrap_future(compiling)
            sequence.grammars[rules] = grammar

    async def _call(self, sequence: Sequence, command: Command) -> None:
        """Run a command on the engine's thread and wait. Raises if the sequence is preempted."""
        self._while_held(sequence, command)
        self._while_held(sequence, lambda: self._post([(sequence, sequence.num_computed_tokens)]))
        await self._next(sequence)

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    async def _next(self, sequence: Sequence) -> int | Scores | Token:
        event = await self._inboxes[sequence].get()
        if isinstance(event, KvrelayError):
            raise event
        return event

    def _set_status(self, sequence: Sequence, status: SequenceStatus) -> None:
        self._commands.put(lambda: setattr(sequence, "status", status))

    def _while_held(self, sequence: Sequence, command: Command) -> None:
        """Submit a command that is skipped if the sequence has been preempted by then."""
        self._commands.put(lambda: command() if sequence.block_tables else None)

    def _deliver(self, events: list[Event]) -> None:
        for sequence, event in events:
            if (inbox := self._inboxes.get(sequence)) is not None:
                inbox.put_nowait(event)
                if inbox.qsize() >= MAX_UNREAD_TOKENS and isinstance(event, Token):
                    sequence.paused = True

    def _fail_all(self) -> None:
        self.dead = True
        self._deliver([(sequence, _stopped()) for sequence in self._inboxes])

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            while not (self.dead and self._commands.empty()):
                self._busy_since = time.monotonic()
                self.engine.interrupt.clear()  # whoever set it has queued its command by now
                while not self._commands.empty():
                    self._commands.get()()
                events = self.engine.step(isolate=True)
                self._after_step(events or [])
                if events is None and self._commands.empty() and not self.dead:
                    self._rest()
        except Exception:
            logger.exception("the engine has stopped")
            self._call_on_loop(self._fail_all)
        finally:
            self.engine.priority_lock.release()

    def _rest(self) -> None:
        """Until the next command, or until time alone may have changed the scheduler's mind."""
        self._busy_since = None
        holds_any = self._scheduler.waiting or self._scheduler.running
        try:
            command = self._commands.get(timeout=LOOK_AGAIN_SECONDS if holds_any else None)
        except queue.Empty:
            return
        self._busy_since = time.monotonic()
        command()

    def _add(self, sequence: Sequence) -> None:
        self._post(_admissions(self._scheduler.admit()))
        try:
            self._post(_admissions(self._scheduler.add(sequence)))
        except OverloadedError as error:
            self._post([(sequence, error)])

    def _prepare_for_handoff(self, sequence: Sequence) -> None:
        preempted: list[Sequence] = []
        self._cache.skip_to(sequence, (sequence.length - 1) // BLOCK_SIZE)
        has_blocks = self._scheduler.grow(sequence, preempted)
        self._post(self.engine.preemption_events(preempted))
        if not has_blocks:
            return
        # No computing overlaps the last writes, so their page faults are taken now.
        first = blocks_for(sequence.num_cached_tokens)
        for group in self.engine.layout.attention:
            for block in sequence.block_tables[group][first:][-_LAST_CHUNK_BLOCKS:]:
                if block != NO_BLOCK:
                    self.engine.pool.fault_in(block)

    def _after_step(self, events: list[Event]) -> None:
        for sequence, event in events:
            # A finished answer must not keep its blocks for as long as its reader takes.
            if isinstance(event, Token) and event.finish_reason:
                self._scheduler.remove(sequence)
        self._post(events + _admissions(self._scheduler.admit()))

    def _post(self, events: list[Event]) -> None:
        if events:
            self._call_on_loop(lambda: self._deliver(events))

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._loop.call_soon_threadsafe(callback)


def _admissions(admitted: list[Sequence]) -> list[Event]:
    return [(sequence, sequence.num_cached_tokens) for sequence in admitted]


def _stopped() -> UnavailableError:
    return UnavailableError("the worker's engine has stopped")
