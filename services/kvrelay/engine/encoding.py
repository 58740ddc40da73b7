"""Runs many callers' texts through an embedder or a reranker, in shared flat batches.

Texts wait in one of three lanes, each with at most one batch under way: those of short requests,
those of the others, and those that are longer than a batch. The lanes take turns between layers. So
a query waits for a layer and not for a bulk job, and nobody waits for all of a huge text.
"""

import asyncio
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from kvrelay.backends.loading import load_backend
from kvrelay.core.bundle import Bundle
from kvrelay.core.encoding import BATCH_TOKENS, SHORT_TOKENS, Sequences, Vectors
from kvrelay.core.errors import ComputeError, OverloadedError, StuckError, UnavailableError
from kvrelay.core.fairness import has_room
from kvrelay.core.resources import usable_cores
from kvrelay.engine.settings import EngineSettings
from kvrelay.models.encoders.encoder import Encoder

logger = logging.getLogger(__name__)

_TURN_TOKENS = 128  # a request's share of a batch in one turn, unless one text is longer
_LONG_SHARE = 0.5  # while all are busy, the other lanes get this much of the short one's time

K = TypeVar("K")
V = TypeVar("V")


@dataclass(eq=False)
class _Shard:
    turns: int
    results: dict[int, Vectors] = field(default_factory=dict)  # by the turn's index
    future: Future[Vectors] = field(default_factory=Future)

    def end(self, outcome: Vectors | Exception) -> None:
        with suppress(InvalidStateError):  # its caller has gone
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class _Turn(NamedTuple):
    shard: _Shard
    number: int
    sequences: Sequences


class _FairQueue(Generic[K, V]):
    """Gives the entry that has been served the fewest tokens.

    A new one starts with what each would have had under exactly equal shares (virtual time).
    """

    def __init__(self, make: Callable[[], V]) -> None:
        self._make = make
        self._values: dict[K, V] = {}
        self._served: dict[K, float] = {}
        self._now = 0.0

    def __bool__(self) -> bool:
        return bool(self._values)

    def __getitem__(self, key: K) -> V:
        if key not in self._values:
            self._values[key] = self._make()
            self._served[key] = self._now
        return self._values[key]

    def next(self) -> K:
        return min(self._served, key=self._served.__getitem__)

    def charge(self, key: K, tokens: int) -> None:
        """An entry whose value is then empty is dropped."""
        self._served[key] += tokens
        self._now += tokens / len(self._values)
        if not self._values[key]:
            del self._values[key], self._served[key]


class _Lane:
    """Callers get equal shares of the tokens, and so do each caller's requests."""

    def __init__(self, batch_tokens: int) -> None:
        self._batch_tokens = batch_tokens
        self._callers = _FairQueue[str, _FairQueue[int, deque[_Turn]]](lambda: _FairQueue(deque))
        self.batch: list[_Turn] = []
        self.steps: Generator[None, None, Vectors] | None = None

    def __bool__(self) -> bool:
        return bool(self.batch or self._callers)

    def add(self, turn: _Turn, caller: str, request: int) -> None:
        self._callers[caller][request].append(turn)

    def fill(self) -> None:
        """Begin a batch, unless one that somebody still wants is under way."""
        if not all(turn.shard.future.done() for turn in self.batch):
            return
        self.batch, self.steps, room = [], None, self._batch_tokens
        while self._callers:
            requests = self._callers[caller := self._callers.next()]
            turn = requests[request := requests.next()][0]
            if tokens := 0 if turn.shard.future.done() else len(turn.sequences.tokens):
                if (room := room - tokens) < 0 and self.batch:
                    return
                self.batch.append(turn)
            requests[request].popleft()
            requests.charge(request, tokens)
            self._callers.charge(caller, tokens)

    def finish(self, outcome: Vectors | Exception) -> None:
        start = 0
        for shard, number, sequences in self.batch:
            if isinstance(outcome, Exception):
                shard.end(outcome)
                continue
            shard.results[number] = outcome[start : (start := start + len(sequences.lengths))]
            if len(shard.results) == shard.turns:
                shard.end(np.concatenate([shard.results[each] for each in range(shard.turns)]))
        self.batch, self.steps = [], None


class EncodingEngine:
    """One thread computes, while the block of `async with` lasts. `encode` is for asyncio tasks."""

    def __init__(self, bundle: Bundle, settings: EngineSettings) -> None:
        bundle.verify()
        threads = settings.threads or usable_cores()
        backend = load_backend(bundle, threads)
        self.bundle, self.numerics, self.dead = bundle, backend.numerics, False
        self.pending_tokens = self.computed_tokens = 0
        self._encoder = Encoder(bundle, backend, threads)
        self._encoder.encode([Sequences(np.zeros((1, 2), np.int32), [1])])  # so no request waits
        self._capacity = settings.max_running + settings.max_waiting
        self._held: dict[_Shard, tuple[str, int]] = {}  # each one's caller and request
        self._short, self._long = _Lane(SHORT_TOKENS), _Lane(BATCH_TOKENS)
        self._huge = _Lane(0)
        self._changed = threading.Condition()
        self._running: tuple[_Lane, float] | None = None  # and when its step began
        # A daemon, so that a hang in native code cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    async def __aenter__(self) -> Self:
        self._thread.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self._changed:
            self.dead = True
            self._changed.notify()
        for shard in self._held:
            shard.end(UnavailableError("the worker's engine has stopped"))
        await asyncio.to_thread(self._thread.join, timeout=5)

    @property
    def active_requests(self) -> int:
        return len(set(self._held.values()))

    def healthy(self, hang_seconds: float) -> bool:
        running = self._running
        is_hung = running is not None and time.monotonic() - running[1] >= hang_seconds
        return self._thread.is_alive() and not is_hung

    def fail_stuck_requests(self) -> None:
        for shard, _, _ in running[0].batch if (running := self._running) else ():
            shard.end(StuckError("the worker's engine got stuck while it worked on this request"))

    async def encode(
        self, sequences: Sequences, caller: str, request: int, is_short: bool
    ) -> Vectors:
        """Shards of one caller with the same `request` share a place, and its turns."""
        sequences.check(self.bundle.config)
        requests = set(self._held.values())
        held = Counter(each for each, _ in requests)
        if (caller, request) not in requests and not has_room(held, caller, self._capacity):
            raise OverloadedError(f"the worker is full: it holds {len(requests)} requests")
        turns = [*sequences.split(_TURN_TOKENS)]
        shard = _Shard(len(turns))
        self._held[shard] = caller, request
        self.pending_tokens += len(sequences.tokens)
        try:
            with self._changed:
                for number, part in enumerate(turns):
                    long = self._huge if len(part.tokens) > BATCH_TOKENS else self._long
                    lane = self._short if is_short else long
                    lane.add(_Turn(shard, number, part), caller, request)
                self._changed.notify()
            vectors = await asyncio.wrap_future(shard.future)
            self.computed_tokens += len(sequences.tokens)
            return vectors
        finally:
            del self._held[shard]
            self.pending_tokens -= len(sequences.tokens)

    def _run(self) -> None:
        short, long, huge = self._short, self._long, self._huge
        owed = lead = 0.0  # seconds: to the other lanes, and of the long one over the huge one
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.dead or short or long or huge)
                if self.dead:
                    return
                other = long if long and (lead <= 0 or not huge) else huge
                lane = short if short.batch or not other or (short and owed <= 0) else other
                lane.fill()
            self._running = lane, (began := time.monotonic())
            if lane.batch:
                self._step(lane)
            self._running, took = None, time.monotonic() - began
            if lane is short:
                owed += took * _LONG_SHARE if other else 0
            else:
                owed = max(owed - took, 0) if other else 0
                lead = lead + (took if lane is long else -took) if long and huge else 0

    def _step(self, lane: _Lane) -> None:
        try:
            lane.steps = lane.steps or self._encoder.steps([turn.sequences for turn in lane.batch])
            next(lane.steps)
        except StopIteration as end:
            lane.finish(end.value)
        except Exception:
            logger.exception("a batch could not be computed")
            lane.finish(ComputeError("the texts could not be computed; the worker's log says why"))
