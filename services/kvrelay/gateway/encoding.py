"""The path of a request to embed or rerank: tokenized here, and computed in shards by workers.

A text's result has the same bits in any batch, so a shard whose worker fails just goes to another.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import grpc
import numpy as np

from kvrelay.core.encoding import SHORT_TOKENS, EmbedRequest, RerankRequest, Sequences, Vectors
from kvrelay.core.errors import KvrelayError, MismatchError, OverloadedError, UnavailableError
from kvrelay.core.limits import MAX_REQUEST_BYTES
from kvrelay.core.receipt import system_fingerprint
from kvrelay.gateway.admission import Admission
from kvrelay.gateway.attempt import RequestInfo, is_task_cancelled
from kvrelay.gateway.base import INLINE_BYTES, BaseGateway
from kvrelay.gateway.failover import FIRST_WAIT_SECONDS, PAUSE_SECONDS, GatewayState
from kvrelay.gateway.fleet.remote_worker import RemoteWorker
from kvrelay.gateway.offload import run_in
from kvrelay.prompt.encoder_prompter import EncoderPrompter
from kvrelay.rpc.calls import CallTracker
from kvrelay.rpc.errors import DrainingError, error_from_rpc
from kvrelay.rpc.logs import request_id
from kvrelay.rpc.tracing import current_span, span
from kvrelay.rpc.worker_messages import encode_request
from kvrelay.v1 import worker_pb2

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SHARD_TOKENS = 4096  # at most, unless one text is longer
_SHARDS_FOR_A_WORKER = 2  # one that it computes, and one that travels
_INLINE_VALUES = 8192  # writing a reply of more than this is worth a thread
_BYTES_FOR_A_VALUE = 8  # of a vector, and of the reply that is made of it


@dataclass(frozen=True)
class Encoded:
    """A row for each text or document. `truncated` has the index of each that was cut."""

    vectors: Vectors
    truncated: list[int]
    prompt_tokens: int


class EncodingGateway(BaseGateway):
    def __init__(
        self,
        name: str,
        prompter: EncoderPrompter,
        state: GatewayState,
        admission: Admission,
        calls: CallTracker,
    ) -> None:
        super().__init__(name, state, admission, calls)
        self.prompter = prompter

    @property
    def ready(self) -> bool:
        return not self._calls.draining and any(worker.ready for worker in self.fleet.workers)

    @property
    def context(self) -> int:
        return self.prompter.context

    @property
    def system_fingerprint(self) -> str:
        """It covers every worker's numerics, since any of them may compute a part of a request."""
        numerics = {worker.numerics for worker in self.fleet.workers if not worker.is_down}
        return system_fingerprint(self.bundle.serving_fingerprint.digest, *sorted(numerics))

    async def encode(
        self,
        request: EmbedRequest | RerankRequest,
        reply: Callable[[Encoded], T],
        timeout: float | None = None,
    ) -> T:
        """`reply` is run while the request still counts against the gateway's limits."""
        arrival, metrics = time.monotonic(), self.metrics
        info = RequestInfo(request_id(), arrival, timeout and arrival + timeout)
        values = request.count * self.prompter.config.dimensions
        # Capped, so that an oversized request is refused as invalid, and not as an overload.
        size = min(request.size + values * _BYTES_FOR_A_VALUE, MAX_REQUEST_BYTES)
        try:
            with self.admission.place(size):
                async with self._calls.admit():
                    with span("prepare"):
                        prepare = partial(self.prompter.prepare, request)
                        prepared = await self._run(prepare, request.size, INLINE_BYTES)
                    with info.account.reserving(prepared.prompt_tokens):
                        vectors = await _Shards(prepared.sequences, info, self._state).computed()

                    def write() -> T:
                        kept = self.prompter.finish(vectors, request)
                        return reply(Encoded(kept, prepared.truncated, prepared.prompt_tokens))

                    written = await self._run(write, values, _INLINE_VALUES)
        except asyncio.CancelledError:
            metrics.shared.count_outcome("cancelled")
            raise
        metrics.shared.count_outcome(request.outcome)
        metrics.prompt_tokens.inc(prepared.prompt_tokens)
        metrics.duration.observe(time.monotonic() - arrival)
        info.account.add(prepared.prompt_tokens)
        return written

    async def tokenize(self, text: str) -> list[int]:
        with self.admission.place(len(text)):
            return await self._run(partial(self.prompter.tokenize, text), len(text), INLINE_BYTES)

    async def _run(self, work: Callable[[], T], size: int, inline: int) -> T:
        return work() if size <= inline else await run_in(self._texts, size, work)


class _Shards:
    """One request's sequences, a few shards at a time on whichever workers have the least to do."""

    def __init__(self, sequences: Sequences, info: RequestInfo, state: GatewayState) -> None:
        self._info, self._state = info, state
        tokens, workers = len(sequences.tokens), max(len(self._ready()), 1)
        self._shards = [*sequences.split(min(max(tokens // workers, SHORT_TOKENS), _SHARD_TOKENS))]
        self._at_once = min(_SHARDS_FOR_A_WORKER * workers, len(self._shards))
        self._number, self._is_short = secrets.randbits(64), tokens <= SHORT_TOKENS
        self._has_begun = False

    async def computed(self) -> Vectors:
        if len(self._shards) == 1:
            return await self._computed(self._shards[0])
        results: dict[int, Vectors] = {}
        left = enumerate(self._shards)

        async def work() -> None:
            for index, shard in left:
                results[index] = await self._computed(shard)

        tasks = [asyncio.create_task(work()) for _ in range(self._at_once)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return np.concatenate([results[index] for index in sorted(results)])

    def _ready(self) -> list[RemoteWorker]:
        """One that failed its self-test is a last resort."""
        ready = [worker for worker in self._state.fleet.workers if worker.ready]
        return [worker for worker in ready if not worker.unproven] or ready

    async def _computed(self, shard: Sequences) -> Vectors:
        state, fingerprint = self._state, self._state.bundle.serving_fingerprint
        message = encode_request(
            shard, fingerprint, self._number, self._is_short, self._info.account.priority
        )
        failed: list[RemoteWorker] = []
        full: set[RemoteWorker] = set()
        while True:
            worker = await self._choose(failed, full)
            try:
                response = await _Call(worker, message, len(shard.tokens), self._info).response()
            except OverloadedError:
                full.add(worker)
            except DrainingError:
                worker.mark_draining()
            except (UnavailableError, MismatchError) as error:
                logger.warning("%s failed: %s", worker, error)
                worker.mark_down(str(error))
                failed.append(worker)
                self._has_begun = True
                if len(failed) > state.settings.max_retries:
                    raise type(error)(f"{error}; gave up after attempt {len(failed)}") from None
                state.metrics.migrations("prefill", "fault").inc()
                self._info.account.migrations += 1
            else:
                self._has_begun = True
                self._info.account.require_valid()
                return np.frombuffer(response.vectors, "<f4").reshape(len(shard.lengths), -1)

    async def _choose(self, failed: list[RemoteWorker], full: set[RemoteWorker]) -> RemoteWorker:
        """Wait for a worker, or raise if that is no longer worth it."""
        began, patience = time.monotonic(), self._state.settings.failover_wait
        while not (able := [worker for worker in self._ready() if worker not in full]):
            self._info.time_left()
            workers, waited = self._state.fleet.workers, time.monotonic() - began
            if self._ready() and not self._has_begun:
                raise OverloadedError("every worker's queue is full; try again later")
            if workers and all(worker.mismatch for worker in workers):
                raise MismatchError(str(workers[0].mismatch))
            if waited >= (patience if self._has_begun else min(patience, FIRST_WAIT_SECONDS)):
                raise UnavailableError("no worker is ready; `kvrelay status` says why")
            await asyncio.sleep(PAUSE_SECONDS)
            full.clear()
        low = self._info.account.priority.low
        return min(
            able, key=lambda it: (it.lagging, it in failed, it.load(low).backlog, it.last_used)
        )


class _Call:
    """One Encode call. It counts towards its worker's load until `response` returns."""

    def __init__(
        self,
        worker: RemoteWorker,
        message: worker_pb2.EncodeRequest,
        tokens: int,
        info: RequestInfo,
    ) -> None:
        metadata = info.metadata(current_span())
        self._worker, self.low = worker, message.priority.low
        self._call = worker.encoder.Encode(message, timeout=info.time_left(), metadata=metadata)
        self._cut: KvrelayError | None = None
        worker.attempts[self], worker.last_used = tokens, time.monotonic()

    async def response(self) -> worker_pb2.EncodeResponse:
        try:
            return await self._call
        except grpc.aio.AioRpcError as error:
            raise error_from_rpc(error, "the worker") from None
        except asyncio.CancelledError:
            if self._cut is None or is_task_cancelled():
                raise
            raise self._cut from None
        finally:
            self._call.cancel()
            del self._worker.attempts[self]

    def cut(self, worker: RemoteWorker) -> None:
        self._cut = UnavailableError("the worker stopped answering")
        self._call.cancel()
