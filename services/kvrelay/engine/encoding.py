"""Runs many callers' texts through an embedder or a reranker, in shared flat batches.

A batch is computed a layer at a time. One of low priority gets a layer only while no other text is
waiting, and keeps what it has computed meanwhile.
"""

import asyncio
import logging
import threading
import time
from collections import Counter
from typing import Self

import numpy as np

from kvrelay.backends.loading import load_backend
from kvrelay.core.bundle import Bundle
from kvrelay.core.encoding import Sequences, Vectors
from kvrelay.core.errors import ComputeError, OverloadedError, StuckError, UnavailableError
from kvrelay.core.fairness import NORMAL, Load, Priority, has_room
from kvrelay.core.resources import usable_cores
from kvrelay.engine.encoding_lanes import Lane, Lanes, Shard
from kvrelay.engine.priority_lock import PriorityLock
from kvrelay.engine.self_test import tested_arithmetic
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.virtual_tokens import LOOK_AGAIN_SECONDS
from kvrelay.models.encoders.encoder import Encoder

logger = logging.getLogger(__name__)


class EncodingEngine:
    """One thread computes, while the block of `async with` lasts. `encode` is for asyncio tasks."""

    def __init__(self, bundle: Bundle, settings: EngineSettings) -> None:
        bundle.verify()
        threads = settings.threads or usable_cores()
        backend = load_backend(bundle, threads)
        self.bundle, self.dead = bundle, False
        self.computed_tokens = 0
        self._encoder = Encoder(bundle, backend, threads)
        self._encoder.encode([Sequences(np.zeros((1, 2), np.int32), [1])])  # so no request waits
        self.arithmetic = tested_arithmetic(bundle, backend, None)
        self._capacity = settings.max_running + settings.max_waiting
        self._held: list[Shard] = []
        self._lanes = {low: Lanes() for low in (False, True)}
        self._priority_lock = PriorityLock(settings.priority_lock)
        self._changed = threading.Condition()
        self._running: tuple[Lane, float] | None = None  # and when its step began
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

    def load(self, only_low: bool = False) -> Load:
        shards = self._shards(True) if only_low else self._held
        requests = {(shard.caller, shard.request) for shard in shards}
        return Load(len(requests), 0, sum(shard.tokens for shard in shards))

    def healthy(self, hang_seconds: float) -> bool:
        running = self._running
        is_hung = running is not None and time.monotonic() - running[1] >= hang_seconds
        return self._thread.is_alive() and not is_hung

    def fail_stuck_requests(self) -> None:
        for shard, _, _ in running[0].batch if (running := self._running) else ():
            shard.end(StuckError("the worker's engine got stuck while it worked on this request"))

    async def encode(
        self,
        sequences: Sequences,
        caller: str,
        request: int,
        is_short: bool,
        priority: Priority = NORMAL,
    ) -> Vectors:
        """Shards of one caller with the same `request` share a place, and its turns."""
        sequences.check(self.bundle.config)
        requests = {(shard.caller, shard.request) for shard in self._shards(priority.low)}
        held = Counter(each for each, _ in requests)
        if (caller, request) not in requests and not has_room(held, caller, self._capacity):
            raise OverloadedError(f"the worker is full: it holds {len(requests)} requests")
        self._held.append(shard := Shard(caller, request, priority))
        try:
            with self._changed:
                self._lanes[priority.low].add(shard, sequences, is_short)
                self._changed.notify()
            vectors = await asyncio.wrap_future(shard.future)
            self.computed_tokens += len(sequences.tokens)
            return vectors
        finally:
            self._held.remove(shard)
            if len(shard.results) < shard.turns:
                with self._changed:
                    self._lanes[priority.low].drop(shard)

    def _run(self) -> None:
        try:
            while chosen := self._choose():
                lanes, lane = chosen
                self._running = lane, (began := time.monotonic())
                if lane.batch:
                    self._step(lane)
                self._running = None
                lanes.record(lane, time.monotonic() - began)
        finally:
            self._priority_lock.release()

    def _choose(self) -> tuple[Lanes, Lane] | None:
        """Wait for work. None once the engine has stopped."""
        with self._changed:
            while not self.dead:
                held_back = {
                    low: it.held_back(self._shards(low)) for low, it in self._lanes.items()
                }
                low = self._priority_lock.may_run_low(bool(self._lanes[False]))
                lanes = self._lanes[low]
                if lane := lanes.next(held_back[low]):
                    return lanes, lane
                self._changed.wait(LOOK_AGAIN_SECONDS if any(self._lanes.values()) else None)
        return None

    def _shards(self, low: bool) -> list[Shard]:
        return [shard for shard in list(self._held) if shard.priority.low == low]

    def _step(self, lane: Lane) -> None:
        try:
            lane.steps = lane.steps or self._encoder.steps([turn.sequences for turn in lane.batch])
            next(lane.steps)
        except StopIteration as end:
            lane.finish(end.value)
        except Exception:
            logger.exception("a batch could not be computed")
            lane.finish(ComputeError("the texts could not be computed; the worker's log says why"))
