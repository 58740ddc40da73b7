"""Runs many callers' texts through an embedder or a reranker, in shared flat batches.

Requests are in one of two lanes, each with at most one batch under way. A batch of short requests
overtakes the other lane's between two layers, so a query waits for a layer and not for a bulk job.
"""

import asyncio
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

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
_LONG_SHARE = 0.5  # while both lanes are busy, the long one gets this much of the short one's time


@dataclass(eq=False)
class _Shard:
    """`unbatched` are its texts that no batch has taken yet, a turn's worth in each."""

    unbatched: deque[Sequences]
    missing: int  # how many of those have no result yet
    results: list[Vectors] = field(default_factory=list)
    future: Future[Vectors] = field(default_factory=Future)

    def end(self, outcome: Vectors | Exception) -> None:
        with suppress(InvalidStateError):  # its caller has gone
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class _Lane:
    """Callers take turns, and so do each caller's requests. A request's shards go in order."""

    def __init__(self, batch_tokens: int) -> None:
        self._batch_tokens = batch_tokens
        self._queued: dict[str, dict[int, deque[_Shard]]] = {}
        self.batch: list[tuple[_Shard, Sequences]] = []
        self.steps: Generator[None, None, Vectors] | None = None

    def __bool__(self) -> bool:
        return bool(self.batch or self._queued)

    def add(self, shard: _Shard, caller: str, request: int) -> None:
        self._queued.setdefault(caller, {}).setdefault(request, deque()).append(shard)

    def fill(self) -> None:
        room = self._batch_tokens
        while self._queued:
            caller, requests = next(iter(self._queued.items()))
            request, shards = next(iter(requests.items()))
            if not (shard := shards[0]).future.done():
                if (room := room - len(shard.unbatched[0].tokens)) < 0 and self.batch:
                    return
                self.batch.append((shard, shard.unbatched.popleft()))
            if shard.future.done() or not shard.unbatched:
                shards.popleft()
            del requests[request], self._queued[caller]
            if shards:
                requests[request] = shards
            if requests:
                self._queued[caller] = requests

    def finish(self, outcome: Vectors | Exception) -> None:
        start = 0
        for shard, part in self.batch:
            if isinstance(outcome, Exception):
                shard.end(outcome)
                continue
            shard.results.append(outcome[start : (start := start + len(part.lengths))])
            shard.missing -= 1
            if not shard.missing:
                shard.end(np.concatenate(shard.results))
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
        for shard, _ in running[0].batch if (running := self._running) else ():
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
        turns = deque(sequences.split(_TURN_TOKENS))
        shard = _Shard(turns, len(turns))
        self._held[shard] = caller, request
        self.pending_tokens += len(sequences.tokens)
        try:
            with self._changed:
                (self._short if is_short else self._long).add(shard, caller, request)
                self._changed.notify()
            vectors = await asyncio.wrap_future(shard.future)
            self.computed_tokens += len(sequences.tokens)
            return vectors
        finally:
            del self._held[shard]
            self.pending_tokens -= len(sequences.tokens)

    def _run(self) -> None:
        short, long, owed = self._short, self._long, 0.0  # seconds, to the long lane
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.dead or short or long)
                if self.dead:
                    return
                lane = short if short.batch or not long or (short and owed <= 0) else long
                if not lane.batch:
                    lane.fill()
            self._running = lane, (began := time.monotonic())
            if lane.batch:
                self._step(lane)
            self._running, took = None, time.monotonic() - began
            owed = max(owed + (took * _LONG_SHARE if lane is short else -took), 0) if long else 0

    def _step(self, lane: _Lane) -> None:
        try:
            lane.steps = lane.steps or self._encoder.steps([part for _, part in lane.batch])
            next(lane.steps)
        except StopIteration as end:
            lane.finish(end.value)
        except Exception:
            logger.exception("a batch could not be computed")
            lane.finish(ComputeError("the texts could not be computed; the worker's log says why"))
