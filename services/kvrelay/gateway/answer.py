"""One answer as the gateway streams it: a delta for each token, and then a summary.

Any gateway can resume a lost stream, because the client holds all the state that this needs.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass, replace

import xxhash

from kvrelay.core.errors import InvalidRequestError, KvrelayError, MismatchError, OverloadedError
from kvrelay.core.fairness import Priority
from kvrelay.core.fingerprint import Fingerprint
from kvrelay.core.job import DraftCounts, FinishReason, Job, Prompt, Token
from kvrelay.core.receipt import MIXED_NUMERICS
from kvrelay.core.request import Message, Request
from kvrelay.gateway.attempt import RequestInfo
from kvrelay.gateway.failover import Failover
from kvrelay.gateway.metrics import ModelMetrics, outcome_of
from kvrelay.gateway.receipts import ReceiptWriter
from kvrelay.output.events import Delta, GenerateStats, Summary, Usage
from kvrelay.output.reader import AnswerReader
from kvrelay.rpc.worker_messages import decode_request
from kvrelay.v1.worker_pb2 import Started


@dataclass(frozen=True)
class ResumePoint:
    """What a client sends to resume an answer. inference.proto describes the fields."""

    seed: int
    token_ids: tuple[int, ...] = ()
    finish_reason: FinishReason | None = None
    digest: bytes = b""
    resumes: int = 0
    numerics: str = ""


def digest_of(request: Request, job: Job, fingerprint: Fingerprint) -> bytes:
    """A hash of everything that decides an answer's tokens and text, except its length limit."""
    prompt = Prompt(job.prompt.token_ids, adapter=job.prompt.adapter)
    bare = replace(job, prompt=prompt, max_tokens=0, prediction=(), priority=Priority())
    digest = xxhash.xxh3_64(decode_request(bare, fingerprint).SerializeToString(deterministic=True))
    digest.update(ascii(request.stop).encode())
    for placed in job.prompt.images:
        digest.update(placed.image.data)
    return digest.digest()


def replay(point: ResumePoint, digest: bytes, job: Job, reader: AnswerReader) -> list[Delta]:
    """Feed the resume point's tokens to `reader`. Returns the deltas that the client has."""
    if point.digest not in (b"", digest):
        raise MismatchError(
            "the answer cannot be resumed here: the request has changed, or this gateway has "
            "another model, template, date or sampling defaults"
        )
    count = len(point.token_ids)
    if count > job.max_tokens:
        raise InvalidRequestError(
            f"the resume point has {count} tokens, and the answer can have {job.max_tokens}"
        )
    ending = point.finish_reason or (FinishReason.LENGTH if count == job.max_tokens else None)
    deltas = []
    for number, token_id in enumerate(point.token_ids, 1):
        if reader.finish_reason:
            raise InvalidRequestError("the resume point has tokens after the answer's stop string")
        try:
            deltas.append(reader.read(Token(token_id, ending if number == count else None)))
        # the reader expects tokens that a grammar allowed
        except (ValueError, LookupError, AssertionError):
            raise InvalidRequestError(
                f"token {number} of the resume point cannot be part of this request's answer"
            ) from None
    return deltas


@dataclass(frozen=True)
class ReaderState:
    """An answer's reader, the deltas of any resumed stream, and its first resume point."""

    reader: AnswerReader
    earlier: list[Delta]
    point: ResumePoint


class AnswerStream:
    """Yields an answer's deltas and then its summary. It can be iterated once.

    `outcome` is the metric's label for how the answer ended, or None until then. `token_ending` is
    the latest token's own finish reason, which stays None if a stop string ends the answer.
    """

    def __init__(
        self,
        job: Job,
        info: RequestInfo,
        tokens: Failover,
        reading: ReaderState,
        metrics: ModelMetrics,
        receipt: ReceiptWriter,
    ) -> None:
        assert job.sampling.seed is not None
        self.seed = job.sampling.seed
        self.request_id = info.request_id
        self.outcome: str | None = None
        self.token_ending: FinishReason | None = None
        self._job = job
        self._arrival = info.arrival
        self._account = info.account
        self._tokens = tokens
        self._reader = reading.reader
        self._point = reading.point
        self._text = [delta.text for delta in reading.earlier]
        self._reasoning = [delta.reasoning for delta in reading.earlier]
        self._metrics = metrics
        self._receipt = receipt
        self._drafts = DraftCounts()
        self._first_at = self._last_at = 0.0
        self._unread_since: float | None = None

    @property
    def started(self) -> bool:
        return bool(self._tokens.starts)

    @property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(self._tokens.generated)

    @property
    def usage(self) -> Usage:
        prompt, generated = len(self._job.prompt), len(self._tokens.generated)
        # A resumed answer's own tokens can be cached too, and do not count.
        cached = min(self._first.cached_positions, prompt)
        return Usage(prompt, generated, cached, self._reader.reasoning_tokens)

    @property
    def message(self) -> Message:
        """The whole answer as an assistant message."""
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        return Message("assistant", (text,), reasoning, self._reader.tool_calls)

    @property
    def decode_worker(self) -> str:
        return self._tokens.starts[-1].decode_worker if self.started else ""

    @property
    def numerics(self) -> str:
        """Of the workers that have computed the answer so far, for its receipt."""
        return (self._tokens.numerics or "") if self._tokens.is_exact else MIXED_NUMERICS

    def resume_point(self) -> ResumePoint:
        return replace(self._point, finish_reason=self.token_ending, numerics=self.numerics)

    async def start(self, *, counts_prompt: bool = True) -> None:
        """Wait until a worker holds the prompt. A complete, resumed answer needs no worker.

        A prompt with several answers counts once in a request's usage.
        """
        prompt = len(self._job.prompt) * counts_prompt
        if not self._reader.finish_reason:
            with self._account.reserving(prompt), self._metrics.waiting.track_inprogress():
                await self._tokens.start()
            waited = time.monotonic() - self._arrival - self._first.prefill_ms / 1000
            self._metrics.queue.observe(max(waited, 0.0))
            self._metrics.prompt_tokens.inc(len(self._job.prompt))
            self._metrics.cached_tokens.inc(self.usage.cached_tokens)
        self._receipt.add_numerics(self.numerics)
        self._account.add(prompt, self.usage.cached_tokens * counts_prompt, len(self.token_ids))
        self._unread_since = time.monotonic()

    async def __aiter__(self) -> AsyncIterator[Delta | Summary]:
        while (reason := self._reader.finish_reason) is None:
            self._unread_since = None
            try:
                token = await self._tokens.next()
                self._account.require_valid()
            except KvrelayError as error:
                # Recorded here, because the consumer may catch the error inside `Gateway.generate`.
                self.outcome = outcome_of(error)
                raise
            self._note_token()
            self._drafts.add(token.draft_result)
            delta, self.token_ending = self._reader.read(token), token.finish_reason
            self._text.append(delta.text)
            self._reasoning.append(delta.reasoning)
            if self._reader.finish_reason and not token.finish_reason:
                self._tokens.close()  # a stop string, which the worker knows nothing of
            self._unread_since = self._last_at
            yield delta
        await self._tokens.finish()
        self._complete_receipt(reason)
        self.outcome = reason.value
        self._metrics.duration.observe(time.monotonic() - self._arrival)
        yield self.summary(reason)

    async def stall(self, seconds: float) -> OverloadedError:
        """Wait until the client has read nothing for `seconds`, and return the error to raise."""
        while True:
            unread = 0.0 if self._unread_since is None else time.monotonic() - self._unread_since
            if unread >= seconds:
                return OverloadedError(f"the answer went unread for {seconds:g} seconds")
            await asyncio.sleep(seconds - unread)

    @property
    def _first(self) -> Started:
        return self._tokens.starts[0] if self.started else Started()

    def _complete_receipt(self, reason: FinishReason) -> None:
        try:
            self._receipt.add_numerics(self.numerics)
            if reason is FinishReason.LENGTH:
                self._receipt.check_length(len(self._job.prompt), len(self._tokens.generated))
        except KvrelayError as error:
            self.outcome = outcome_of(error)
            raise

    def _note_token(self) -> None:
        now = time.monotonic()
        self._metrics.generated_tokens.inc()
        self._account.add(generated=1)
        if self._first_at:
            self._metrics.token_gap.observe(now - self._last_at)
        else:
            self._first_at = now
            self._metrics.first_token.observe(now - self._arrival)
        self._last_at = now

    def summary(self, reason: FinishReason) -> Summary:
        """The figures for the prompt are those of the first attempt."""
        starts, first = self._tokens.starts, self._first
        stats = GenerateStats(
            start_pos=len(self._job.prompt),
            kv_bytes=sum(start.kv_bytes for start in starts),
            prefill_worker=first.prefill_worker,
            decode_worker=self.decode_worker,
            migrations=self._tokens.migrations,
            queue_ms=first.queue_ms,
            prefill_ms=first.prefill_ms,
            handoff_ms=first.handoff_ms,
            first_token_ms=max(self._first_at - self._arrival, 0.0) * 1000,
            decode_ms=(self._last_at - self._first_at) * 1000,
            total_ms=(time.monotonic() - self._arrival) * 1000,
            resumes=self._point.resumes,
            **asdict(self._drafts),
        )
        calls, stop_string = self._reader.tool_calls, self._reader.stop_string
        return Summary(reason, self.usage, stats, self.seed, self.request_id, calls, stop_string)
