"""One answer's tokens, from as many attempts as it takes.

A new attempt gets the prompt and every token received so far. Sampling depends only on the seed and
the position, so it continues exactly as the lost attempt would have. When scoring a prompt, it
starts at the first token that has no score yet.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import (
    DamagedKVError,
    KvrelayError,
    MismatchError,
    OverloadedError,
    PreemptedError,
    UnavailableError,
)
from kvrelay.core.job import FinishReason, Job, Logprobs, Prompt, Token
from kvrelay.gateway.attempt import Attempt, AttemptError, RequestInfo
from kvrelay.gateway.fleet.pools import Fleet
from kvrelay.gateway.fleet.remote_worker import RemoteWorker
from kvrelay.gateway.fleet.routing import Preference, Route, choose, kv_kind, look_up_caches
from kvrelay.gateway.metrics import ModelMetrics
from kvrelay.gateway.quarantine import CrashHistory, Quarantine
from kvrelay.gateway.settings import GatewaySettings
from kvrelay.rpc.errors import DrainingError
from kvrelay.v1 import worker_pb2

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 0.05
# How long a new request waits for a worker. Failing loses nothing yet, and it can go elsewhere.
FIRST_WAIT_SECONDS = 3.0
# How long an answer that has begun waits for full queues, which empty as other answers end.
_OVERLOAD_WAIT_SECONDS = 300.0
# Each token resets the retry count, but total faults are capped at this many times --max-retries,
# since a request may also kill workers slowly.
_RETRY_RENEWALS = 4
# How long a suspect request waits for a second worker. It may only have been unlucky, so this is as
# long as a restart can take.
_SUSPECT_WAIT_SECONDS = 120.0


@dataclass(frozen=True)
class GatewayState:
    """What all the answers of one served model share. `fleet` has only its workers."""

    bundle: Bundle
    fleet: Fleet
    settings: GatewaySettings
    metrics: ModelMetrics
    quarantine: Quarantine


class Failover:
    """Call `start`, then `next` until a token has a finish reason. Always call `close`.

    `budget` returns the job's `max_tokens` for the context length that is served now. It is asked
    again until the answer begins, since a request can arrive before any worker has reported its
    context length.
    """

    def __init__(
        self, job: Job, info: RequestInfo, state: GatewayState, budget: Callable[[], int]
    ) -> None:
        self.generated = list(job.generated)
        self.scores: list[Logprobs] = []
        self.starts: list[worker_pb2.Started] = []
        self.migrations = 0
        self.numerics: str | None = None  # of the worker that began the answer
        self.is_exact = True  # whether any worker with those numerics would give the same answer
        self._job = job
        self._info = info
        self._state = state
        self._budget = budget
        self._attempt: Attempt | None = None
        self._attempt_context = 0
        self._aborted: KvrelayError | None = None
        self._faults = 0
        self._recent_faults = 0  # this and the fields below are reset by progress
        self._crashes = CrashHistory(state.fleet, state.settings.failover_wait)
        self._failed: set[RemoteWorker] = set()
        self._full: set[RemoteWorker] = set()
        self._full_since: float | None = None

    @property
    def prompt(self) -> Prompt:
        return self._job.prompt

    def score_prompt(self, start: int, *, only: bool) -> None:
        """Make `start` collect `scores` from position `start` on. With `only`, generate nothing."""
        self._job = replace(self._job, score_from=start)
        if only:
            self._budget = lambda: 0

    async def start(self) -> None:
        """Return once a decode worker has the prompt's KV."""
        while True:
            route = await self._route()
            self._check_wanted()
            self._attempt_context = route.decode.context
            job = replace(self._job, generated=tuple(self.generated), score_from=self._score_from)
            fingerprint = self._state.bundle.serving_fingerprint
            self._attempt = Attempt(route, job, fingerprint, self._info)
            if self._crashes.protected_worker:
                self._state.quarantine.on_trial[self._job.priority.low] = self
            try:
                self.starts.append(await self._attempt.started(partial(self._add_scores, route)))
            except AttemptError as failure:
                self._recover(failure, "prefill")
            else:
                self._note_numerics(route)
                self._full_since = None
                self._full.clear()
                return

    async def next(self) -> Token:
        if self._outgrew_its_worker():
            await self.finish()
            self._count_migration("decode", "context")
            await self.start()
        while True:
            assert self._attempt is not None
            try:
                token = await self._attempt.token()
            except AttemptError as failure:
                self._recover(failure, "decode")
                await self.start()
            else:
                self.generated.append(token.id)
                self._note_progress()
                if token.finish_reason is FinishReason.LENGTH and self._outgrew_its_worker():
                    return replace(token, finish_reason=None)
                return token

    async def finish(self) -> None:
        """After the last token, let the worker end the call itself."""
        if self._attempt is not None:
            await self._attempt.finish()

    def close(self) -> None:
        if self._attempt is not None:
            self._attempt.close()
        self._end_trial()
        if self._crashes.is_suspect:  # even if cancelled: a client that gave up will retry
            self._state.quarantine.add(self._job)

    def abort(self, error: KvrelayError) -> None:
        """Stop the work now. `start` and `next` raise `error`, also if they are waiting."""
        self._aborted = error
        self.close()

    @property
    def _has_begun(self) -> bool:
        return bool(self.starts or self.scores or self.generated)

    @property
    def _length(self) -> int:
        return len(self._job.prompt) + len(self.generated)

    @property
    def _score_from(self) -> int | None:
        """Where the next attempt starts to score. None if it has only an answer to generate."""
        if self._job.score_from is None:
            return None
        start = self._job.score_from + len(self.scores)
        return None if start == len(self._job.prompt) and self._job.max_tokens else start

    def _add_scores(self, route: Route, scores: list[Logprobs]) -> None:
        self.scores += scores
        self._note_numerics(route)
        self._note_progress()

    def _note_numerics(self, route: Route) -> None:
        self.numerics = self.numerics or route.decode.numerics
        self.is_exact &= route.decode.numerics == self.numerics and not route.decode.unproven

    def _note_progress(self) -> None:
        if self._recent_faults:
            self._recent_faults = 0
            self._failed.clear()
            self._crashes.clear()
            self._end_trial()

    def _end_trial(self) -> None:
        on_trial, low = self._state.quarantine.on_trial, self._job.priority.low
        if on_trial.get(low) is self:
            del on_trial[low]

    def _outgrew_its_worker(self) -> bool:
        """Whether the answer has filled the context of a worker that has less than it needs."""
        return self._length >= self._attempt_context and len(self.generated) < self._job.max_tokens

    def _check_wanted(self) -> None:
        if self._aborted:
            raise self._aborted
        self._info.time_left()

    def _recover(self, failure: AttemptError, stage: str) -> None:
        """Prepare for another attempt, or raise the error that the client should get."""
        assert self._attempt is not None
        self._attempt.close(failure.error)
        self._end_trial()
        self._check_wanted()
        error, culprit = failure.error, failure.culprit
        if isinstance(error, PreemptedError):
            self._state.metrics.preemptions.inc()
        elif isinstance(error, OverloadedError):
            self._full.add(culprit)
        elif isinstance(error, DrainingError):
            if stage == "decode":
                self._count_migration(stage, "drain")
        elif isinstance(error, UnavailableError | DamagedKVError | MismatchError):
            self._crashes.record(failure, was_streaming=self._attempt.has_output)
            self._spend_retry(failure)
            self._count_migration(stage, "fault")
        else:
            raise error  # caused by the request, so another worker would fail too

    def _spend_retry(self, failure: AttemptError) -> None:
        error, culprit = failure.error, failure.culprit
        logger.warning("%s failed after %d tokens: %s", culprit, len(self.generated), failure)
        self._faults += 1
        self._recent_faults += 1
        if not isinstance(error, DamagedKVError):  # which says nothing about either worker
            self._failed.add(culprit)
        retries = self._state.settings.max_retries
        if self._recent_faults > retries or self._faults > retries * _RETRY_RENEWALS:
            raise type(error)(f"{error}; gave up after attempt {self._faults}")

    def _count_migration(self, stage: str, cause: str) -> None:
        self.migrations += 1
        self._info.account.migrations += 1
        self._state.metrics.migrations(stage, cause).inc()

    async def _route(self) -> Route:
        prompt = self._job.prompt.followed_by(tuple(self.generated))
        began = time.monotonic()
        while True:
            self._fit_to_context()
            decoders, prefillers = self._candidates()
            if decoders:
                config = self._state.bundle.config
                scored = self._score_from  # scored positions are computed even if cached
                reusable = replace(prompt, token_ids=prompt.token_ids[: scored and scored - 1])
                found = await look_up_caches(reusable, config, (decoders, prefillers))
                # Workers may have come and gone during the lookup.
                decoders, prefillers = self._candidates()
                if decoders:
                    preference = Preference(self.numerics, self._failed, self._job.priority.low)
                    return choose(prompt, decoders, prefillers, found, preference)
            await self._pause(began)

    def _fit_to_context(self) -> None:
        if not self.starts:
            # A resumed answer that has not ended needs room for one more token.
            least = len(self.generated) + 1 if self.generated else 0
            self._job = replace(self._job, max_tokens=max(self._budget(), least))

    def _candidates(self) -> tuple[list[RemoteWorker], list[RemoteWorker]]:
        """The decode and prefill workers to choose from; no decode worker if it must wait."""
        fleet = self._state.fleet
        # The decode worker computes a prompt that is scored, or too long for every prefill worker.
        able = [] if self._score_from else fleet.prefill.holding(self._length)
        pools = self._fit_decoders(), able
        decoders: list[RemoteWorker] = []
        prefillers: list[RemoteWorker] = []
        # Workers of two kinds cannot work together, so each kind is judged alone.
        for kind in dict.fromkeys(map(kv_kind, pools[0])):
            own = self._usable(*([it for it in pool if kv_kind(it) == kind] for pool in pools))
            decoders, prefillers = decoders + own[0], prefillers + own[1]
        return decoders, prefillers

    def _fit_decoders(self) -> list[RemoteWorker]:
        """One that failed its self-test is a last resort, and never for another's answer."""
        workers = self._state.fleet.decode.holding(self._length)
        sound = [it for it in workers if not it.unproven or it.numerics == self.numerics]
        return sound if sound or self.numerics else workers

    def _usable(
        self, decoders: list[RemoteWorker], able: list[RemoteWorker]
    ) -> tuple[list[RemoteWorker], list[RemoteWorker]]:
        # A prefill worker that failed us can look healthy from here, as behind a partition.
        prefillers = [worker for worker in able if worker not in self._failed]
        if self._crashes.protected_worker:
            decoders, prefillers = self._crashes.narrow(decoders, able), able
            if self._job.priority.low in self._state.quarantine.on_trial:
                return [], []
        with_room = [worker for worker in prefillers if worker not in self._full]
        if prefillers and not with_room:
            return [], []  # moving an overload onto the decode workers would stall every stream
        return [worker for worker in decoders if worker not in self._full], with_room

    async def _pause(self, began: float) -> None:
        """Wait a moment for a worker, or raise if that is no longer worth it."""
        now = time.monotonic()
        self._check_wanted()
        decode = self._state.fleet.decode
        if self._full and self._fit_decoders():
            self._full_since = self._full_since or now
            if not self._has_begun or now - self._full_since > _OVERLOAD_WAIT_SECONDS:
                raise OverloadedError("every worker's queue is full; try again later")
            self._full.clear()
        elif self._crashes.protected_worker:
            if self._crashes.is_suspect and now - began >= _SUSPECT_WAIT_SECONDS:
                raise UnavailableError(
                    "workers failed while running this request, so it is not risked on the last one"
                )
        else:
            mismatches = [worker.mismatch for worker in decode.workers if worker.mismatch]
            if mismatches and len(mismatches) == len(decode.workers):
                raise MismatchError(str(mismatches[0]))
            patience = self._state.settings.failover_wait
            if self._attempt is None and not self._has_begun:
                patience = min(patience, FIRST_WAIT_SECONDS)
            if now - began >= patience and decode.holding(self._length):
                raise UnavailableError(
                    "the decode workers that are ready failed their self-test, so they cannot go "
                    "on with this answer; `kvrelay status` says why"
                )
            if now - began >= patience and decode.ready():
                raise UnavailableError(
                    f"no ready decode worker has a context of over {self._length} positions, "
                    "which this answer needs; `kvrelay status` shows each worker's"
                )
            if now - began >= patience:
                raise UnavailableError("no decode worker is ready; `kvrelay status` says why")
        await asyncio.sleep(PAUSE_SECONDS)
