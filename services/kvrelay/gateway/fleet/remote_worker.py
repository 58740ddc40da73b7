"""One worker as the gateway sees it: its channel, its last status and the calls that use it."""

import asyncio
import logging
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import grpc

from kvrelay.core.bundle import Bundle
from kvrelay.core.errors import MismatchError, shorten
from kvrelay.core.fairness import Load
from kvrelay.core.version import VERSION
from kvrelay.gateway.settings import GatewaySettings
from kvrelay.rpc.worker_messages import fingerprint_from_proto
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1 import worker_pb2, worker_pb2_grpc

logger = logging.getLogger(__name__)

ROLE_NAMES = {pb.WORKER_ROLE_PREFILL: "prefill", pb.WORKER_ROLE_DECODE: "decode"}
STATE_NAMES = {
    pb.WORKER_STATE_READY: "ready",
    pb.WORKER_STATE_DRAINING: "draining",
    pb.WORKER_STATE_DOWN: "down",
}
_LAG_SECONDS = 1.0
_LOOKUP_SECONDS = 0.25


class Dependent(Protocol):
    """A call that cannot go on without a worker."""

    low: bool  # its priority

    def cut(self, worker: "RemoteWorker") -> None: ...


class PromptHashes(NamedTuple):
    """The hashes of a prompt's blocks and images, which show what two prompts share."""

    block_keys: Sequence[bytes] = ()
    images: frozenset[tuple[bytes, bytes]] = frozenset()  # cache scope and digest


class RemoteWorker:
    """A worker, polled for its status from this object's creation until `close`.

    `attempts` maps each open call to its prefill work, in positions. `prompts` holds the calls
    whose prompt the worker has not finished. `context` is the context length that it last reported,
    or 0 if unknown. A crash resets neither that nor what it said of its model: `fingerprint`,
    `model`, `encodes` and `adapters`, which maps names to digests. It must run any `bundle`.
    """

    def __init__(
        self,
        role: pb.WorkerRole.ValueType,
        address: str,
        channel: grpc.aio.Channel,
        bundle: Bundle | None,
        settings: GatewaySettings,
    ) -> None:
        self.role = role
        self.address = address
        self.listed = True
        self.last_used = 0.0
        self.context = 0
        self.attempts: dict[Dependent, int] = {}
        self.prompts: dict[Dependent, PromptHashes] = {}
        self.mismatch: MismatchError | None = None
        self.decoder = worker_pb2_grpc.DecodeServiceStub(channel)
        self.encoder = worker_pb2_grpc.EncodeServiceStub(channel)
        self.leases = worker_pb2_grpc.LeaseServiceStub(channel)
        self.responses = worker_pb2_grpc.ResponseServiceStub(channel)
        self.stub = worker_pb2_grpc.WorkerServiceStub(channel)
        self._channel = channel
        self._required = self.fingerprint = bundle.serving_fingerprint if bundle else None
        self._most_context = bundle.config.text.context if bundle else sys.maxsize
        self.model = ""
        self.encodes = False
        self.adapters: dict[str, str] = {}
        self._settings = settings
        self._info = pb.WorkerInfo(state=pb.WORKER_STATE_DOWN, reason="it has not answered yet")
        # The load from other gateways. This gateway's own is counted live, since a burst arrives
        # faster than polls.
        self._others = dict.fromkeys((False, True), Load())
        self._asked_at: float | None = None
        self._poller = asyncio.create_task(self._keep_polling())

    def __str__(self) -> str:
        return f"the {ROLE_NAMES[self.role]} worker at {self.address}"

    @property
    def ready(self) -> bool:
        # The channel learns of a crash at once, well before the next poll.
        return (
            self.listed
            and self._info.state == pb.WORKER_STATE_READY
            and self._channel.get_state() == grpc.ChannelConnectivity.READY
        )

    @property
    def lagging(self) -> bool:
        """Slow to answer a poll: perhaps frozen, but not yet for long enough to be down."""
        return self._asked_at is not None and time.monotonic() - self._asked_at > _LAG_SECONDS

    @property
    def is_down(self) -> bool:
        return self._info.state == pb.WORKER_STATE_DOWN

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def numerics(self) -> str:
        return self._info.numerics

    @property
    def unproven(self) -> bool:
        """Whether its kernels failed their known-answer test."""
        return bool(self._info.self_test_failure)

    @property
    def kv_dtype(self) -> str:
        return self._info.kv_dtype

    def load(self, low: bool) -> Load:
        """What a request would find ahead of it. For a normal one, low priority does not count."""
        ours, others = self._our_load(low), self._others[low]
        return Load(others.active + ours.active, others.waiting, others.backlog + ours.backlog)

    def describe(self) -> pb.WorkerInfo:
        info = pb.WorkerInfo()
        info.CopyFrom(self._info)
        info.role, info.address, info.context_length = self.role, self.address, self.context
        info.model = self.model
        if not self.listed and info.state == pb.WORKER_STATE_READY:
            info.state = pb.WORKER_STATE_DRAINING
        return info

    async def look_up(self, block_keys: Sequence[bytes]) -> worker_pb2.LookupPrefixResponse:
        """Ask how much of a prompt it has cached. This is a hint, so a failure counts as none."""
        request = worker_pb2.LookupPrefixRequest(block_keys=block_keys)
        try:
            return await self.stub.LookupPrefix(request, timeout=_LOOKUP_SECONDS)
        except grpc.aio.AioRpcError:
            return worker_pb2.LookupPrefixResponse()

    async def poll(self) -> None:
        ours = {low: self._our_load(low) for low in self._others}
        timeout = self._settings.worker_timeout
        try:
            status = await self.stub.GetWorkerStatus(
                worker_pb2.GetWorkerStatusRequest(), timeout=timeout
            )
        except grpc.aio.AioRpcError as error:
            self.mismatch = None
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self.mark_down(f"it did not answer within {timeout:g} s")
                self._cut_attempts()
            elif error.code() == grpc.StatusCode.UNAUTHENTICATED:
                self.mark_down("it needs a cluster secret, and this gateway has another or none")
            else:
                self.mark_down(f"it is unreachable: {(error.details() or '')[:200]}")
        else:
            info, low = status.info, status.low
            whole = Load(info.active_requests, info.waiting_requests, status.pending_positions)
            part = Load(low.active_requests, low.waiting_requests, low.pending_positions)
            self._others[True] = whole.without(ours[True])
            self._others[False] = whole.without(part).without(ours[False])
            self._take_status(status)

    def mark_down(self, reason: str) -> None:
        """Send it nothing until a poll says otherwise."""
        name, pid = self._info.name, self._info.pid
        self._set(pb.WorkerInfo(name=name, pid=pid, state=pb.WORKER_STATE_DOWN, reason=reason))

    def mark_draining(self) -> None:
        self._info.state = pb.WORKER_STATE_DRAINING

    async def close(self) -> None:
        self._poller.cancel()
        await asyncio.gather(self._poller, return_exceptions=True)
        await self._channel.close()

    def _take_status(self, status: worker_pb2.GetWorkerStatusResponse) -> None:
        info = status.info
        self.mismatch = None
        try:
            self._require_same(status)
        except MismatchError as error:
            self.mismatch = error
            info.state, info.reason = pb.WORKER_STATE_DOWN, str(error)
        if info.role != self.role:
            info.state = pb.WORKER_STATE_DOWN
            info.reason = f"it is not a {ROLE_NAMES[self.role]} worker"
        context = min(info.context_length, self._most_context)
        self.context = 0 if self.mismatch or info.role != self.role else context
        if not self.mismatch:
            self.fingerprint = fingerprint_from_proto(status.fingerprint)
            self.model, self.encodes = info.model, status.encodes
            self.adapters = {adapter.name: adapter.digest for adapter in status.adapters}
        if info.state not in STATE_NAMES:
            info.state, info.reason = pb.WORKER_STATE_DOWN, "it reports an unknown state"
        self._set(info)
        if info.state == pb.WORKER_STATE_DOWN:
            self._cut_attempts()  # a hung engine keeps its streams open and silent

    def _require_same(self, status: worker_pb2.GetWorkerStatusResponse) -> None:
        whose = f"the {ROLE_NAMES[self.role]} worker"
        if status.version != VERSION:
            theirs = shorten(status.version) if status.version else "0.1"
            raise MismatchError(
                f"{whose} runs kvrelay {theirs}, and this gateway {VERSION}; "
                "give each release gateways and workers of its own"
            )
        if self._required:
            self._required.require_same(fingerprint_from_proto(status.fingerprint), whose)

    def _our_load(self, low: bool) -> Load:
        work = [positions for call, positions in self.attempts.items() if low or not call.low]
        return Load(len(work), 0, sum(work))

    def _set(self, info: pb.WorkerInfo) -> None:
        if info.state != self._info.state:
            if info.state == pb.WORKER_STATE_DOWN:
                logger.warning("%s is down: %s", self, info.reason)
            else:
                logger.info("%s is %s", self, STATE_NAMES[info.state])
        self._info = info

    def _cut_attempts(self) -> None:
        for attempt in list(self.attempts):
            attempt.cut(self)

    async def _keep_polling(self) -> None:
        while True:
            self._asked_at = time.monotonic()
            await self.poll()
            self._asked_at = None
            await asyncio.sleep(self._settings.poll_interval)
