"""Gets a prompt's KV into a reserved sequence: from a prefill worker, or by computing it here."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc

from kvrelay.core.block_keys import shared_blocks
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.errors import DamagedKVError, KvrelayError, MismatchError, shorten
from kvrelay.core.job import Prompt
from kvrelay.decode.dialer import Dialer
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.sequence import Sequence
from kvrelay.rpc.calls import CALLER_KEY
from kvrelay.rpc.errors import DeadlineError, PrefillFailedError, error_from_rpc, status_of
from kvrelay.rpc.kv_codec import KVDecoder
from kvrelay.rpc.logs import request_metadata
from kvrelay.rpc.worker_messages import (
    fingerprint_from_proto,
    fingerprint_to_proto,
    priority_to_proto,
    prompt_to_proto,
)
from kvrelay.v1.worker_pb2 import LookupPrefixRequest, PrefillRequest, PrefillResponse
from kvrelay.v1.worker_pb2_grpc import PrefillServiceStub, WorkerServiceStub
from kvrelay.worker.metrics import Stopwatch
from kvrelay.worker.server import WorkerServer

log = logging.getLogger(__name__)

_MOST_REPEATED = 1 / 8  # of the positions that are new


@dataclass(frozen=True)
class PrefillOutcome:
    """Who computed a prompt. `cached` counts the positions that nobody had to."""

    worker: str
    cached: int
    kv_bytes: int = 0
    handoff_seconds: float = 0.0


class Handoff:
    """Fetches prompts' KV. It never retries: only the gateway knows which other workers are up."""

    def __init__(self, worker: WorkerServer, dialer: Dialer, local_prefill_tokens: int) -> None:
        self._worker = worker
        self._engine = worker.engine
        self._dialer = dialer
        self._queue = HandoffQueue(worker.engine)
        self._local_prefill_tokens = local_prefill_tokens

    async def fill(
        self, sequence: Sequence, prompt: Prompt, source: str, timeout: float | None
    ) -> PrefillOutcome:
        """Raises PrefillFailedError for whatever is the fault of the worker at `source`."""
        try:
            if source and not self._is_short_suffix(sequence):
                async with self._queue.turn(sequence):
                    is_short = self._is_short_suffix(sequence)  # after what others have brought
                    if not (is_short or await self._lags_behind(sequence, source, timeout)):
                        return await self._fetch(sequence, prompt, source, timeout)
        except grpc.aio.AioRpcError as error:
            raise self._blame(error_from_rpc(error, "the prefill worker"), source) from error
        except (DamagedKVError, MismatchError) as error:
            raise self._blame(error, source) from error
        async for _ in self._engine.prefill(sequence):
            pass
        return PrefillOutcome(self._worker.name, sequence.num_cached_tokens)

    def _is_short_suffix(self, sequence: Sequence) -> bool:
        short = sequence.length - sequence.num_cached_tokens <= self._local_prefill_tokens
        return short and sequence.num_cached_tokens > 0 and not sequence.needs_images

    async def _lags_behind(self, sequence: Sequence, source: str, timeout: float | None) -> bool:
        """Whether a prefill worker would spend much of its work on an agent's earlier turns.

        Only this worker has the KV of its own answers, and of the turns that it computed itself.
        The same goes for the snapshots of any chat with a recurrent model.
        """
        is_next_turn = (
            sequence.job.structure.calls or self._worker.cache.layout.state_blocks
        ) and sequence.num_cached_tokens
        if not (is_next_turn and self._local_prefill_tokens) or sequence.needs_images:
            return False
        request = LookupPrefixRequest(block_keys=sequence.block_keys)
        async with self._dialer.channel(source) as channel:
            theirs = await WorkerServiceStub(channel).LookupPrefix(request, timeout=timeout)
        repeated = sequence.num_cached_tokens - max(
            theirs.cached_positions, theirs.stored_positions
        )
        return repeated > (sequence.length - sequence.num_cached_tokens) * _MOST_REPEATED

    async def _fetch(
        self, sequence: Sequence, prompt: Prompt, source: str, timeout: float | None
    ) -> PrefillOutcome:
        request = PrefillRequest(
            fingerprint=fingerprint_to_proto(self._worker.fingerprint),
            prompt=prompt_to_proto(prompt),
            held_positions=sequence.num_cached_tokens,
            priority=priority_to_proto(sequence.job.priority),
        )
        async with self._dialer.channel(source) as channel:
            stub = PrefillServiceStub(channel)
            metadata = (*request_metadata(), (CALLER_KEY, sequence.caller))
            call = stub.Prefill(request, timeout=timeout, metadata=metadata)
            try:
                return await self._receive(sequence, prompt, aiter(call))
            finally:
                call.cancel()

    async def _receive(
        self, sequence: Sequence, prompt: Prompt, events: AsyncIterator[PrefillResponse]
    ) -> PrefillOutcome:
        # Chunks are written by the task that holds the reservation, so none can outlive it.
        watch = Stopwatch()
        event = await anext(events, None)
        if event is None or not event.HasField("header"):
            raise DamagedKVError("the handoff does not begin with a header")
        header = event.header
        theirs = fingerprint_from_proto(header.fingerprint)
        self._worker.fingerprint.require_same(theirs, "the prefill worker")

        cache = self._worker.cache
        if header.kv_dtype != cache.layout.dtype:
            raise MismatchError(
                f"the prefill worker keeps its KV in {shorten(header.kv_dtype)}, not "
                f"{cache.layout.dtype}; start both workers with the same --kv-dtype"
            )
        if header.numerics != self._worker.numerics:
            raise MismatchError(
                f"the prefill worker's numerics are {shorten(header.numerics, 200)}, not "
                f"{self._worker.numerics}; give both workers one bundle"
            )
        lacking = cache.handoff_slots(sequence, sequence.num_cached_tokens)
        decoder = KVDecoder(prompt, cache.layout.groups, lacking)
        self._engine.expect_kv(sequence)
        while (event := await anext(events, None)) is not None and event.HasField("chunk"):
            self._engine.write_kv(sequence, *decoder.chunk(event.chunk))
        if event is None or not event.HasField("trailer"):
            raise DamagedKVError("the handoff does not end with a trailer")
        result = decoder.trailer(event.trailer)
        if await anext(events, None) is not None:
            raise DamagedKVError("the handoff goes on after its trailer")
        self._engine.accept(sequence, result)

        added = max(0.0, watch.lap() - event.trailer.compute_ms / 1000)
        self._worker.metrics.handoff.observe(added)
        self._worker.metrics.handoff_bytes.inc(decoder.received_bytes)
        cached = max(header.cached_positions, event.trailer.cached_positions)
        return PrefillOutcome(header.worker, cached, decoder.received_bytes, added)

    def _blame(self, error: KvrelayError, source: str) -> KvrelayError:
        if isinstance(error, DeadlineError):
            return error
        code = status_of(error).code.name
        self._worker.metrics.handoff_failures.labels(code).inc()
        log.info("no handoff from %.60a: %s", source, code)
        return PrefillFailedError(error)


class HandoffQueue:
    """Lets prompts that begin alike share one handoff: later ones wait for the first's blocks."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._under_way: dict[Sequence, asyncio.Event] = {}
        self._last_keys: list[bytes] = []  # of the turn that ended last

    @asynccontextmanager
    async def turn(self, sequence: Sequence) -> AsyncIterator[None]:
        """Enter once the sequence has all that is worth waiting for, and fill in the rest inside.

        However another's turn ends, those behind it look again, and one of them takes its place.
        """
        # It may have got its blocks just before that turn's entered the cache.
        if (
            shared_blocks(sequence.block_keys, self._last_keys) * BLOCK_SIZE
            > sequence.num_computed_tokens
        ):
            await self._engine.catch_up(sequence)
        while ahead := self._worth_waiting_for(sequence):
            await ahead.wait()
            await self._engine.catch_up(sequence)
        self._under_way[sequence] = ended = asyncio.Event()
        try:
            yield
        finally:
            del self._under_way[sequence]
            self._last_keys = sequence.block_keys
            ended.set()

    def _worth_waiting_for(self, sequence: Sequence) -> asyncio.Event | None:
        """The end of a handoff that is mostly this prompt's too, if one is under way.

        Relayed blocks can be shared only once their whole prompt is here, which may be long.
        """
        for other, ended in self._under_way.items():
            if other.low and not sequence.low:
                continue
            blocks = shared_blocks(sequence.block_keys, other.block_keys)
            place = min(blocks, sequence.num_reusable_tokens // BLOCK_SIZE)
            shared = place * BLOCK_SIZE
            is_mostly_shared = other.length - shared < shared - sequence.num_computed_tokens
            if is_mostly_shared and self._engine.engine.cache.handoff_serves(other, place):
                return ended
        return None
