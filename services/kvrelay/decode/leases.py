"""The contexts that a decode worker keeps for gateways, bounded in number, bytes and time."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from prometheus_client import Gauge

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, NotFoundError, OverloadedError
from kvrelay.core.fairness import has_bytes, has_room
from kvrelay.rpc.calls import Context
from kvrelay.rpc.errors import status_of
from kvrelay.rpc.strict import refuse_unknown_fields
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.worker.server import WorkerServer


@dataclass
class _Lease:
    owner: str
    history: bytes
    block_keys: list[bytes]
    seconds: int
    expiry: asyncio.TimerHandle


class LeaseServicer:
    """A lease holds no block, so contexts can never keep memory from a running request."""

    def __init__(self, worker: WorkerServer) -> None:
        self._engine = worker.engine
        self._calls = worker.server.calls
        self._leases: dict[bytes, _Lease] = {}
        worker.leases = self._leases
        registry = worker.server.registry
        count = Gauge("kvrelay_contexts", "Contexts under a lease.", registry=registry)
        count.set_function(self._leases.__len__)
        size = Gauge("kvrelay_context_bytes", "Their tokens, text and images.", registry=registry)
        size.set_function(lambda: sum(len(it.history) for it in list(self._leases.values())))

    async def GrantLease(
        self, request: pb.GrantLeaseRequest, context: Context
    ) -> pb.GrantLeaseResponse:
        async with self._calls.unary(context), self._calls.admit():
            refuse_unknown_fields(request)
            if not 1 <= request.seconds <= limits.MAX_LEASE_SECONDS:
                raise InvalidRequestError(f"a lease cannot last {request.seconds} seconds")
            history, keys = request.history, self._engine.worth_keeping(list(request.block_keys))
            size = request.trial_bytes or len(history)
            swaps = self._lack(request.owner, size) is not None
            if swaps and (lack := self._lack(request.owner, size, without=request.replaces)):
                raise OverloadedError(lack)
            if not request.HasField("trial_bytes"):
                if swaps:
                    self._end(request.replaces)
                self._end(request.name)
                expiry = self._expire(request.name, request.seconds)
                lease = _Lease(request.owner, history, keys, request.seconds, expiry)
                self._leases[request.name] = lease
                self._engine.favour(keys, request.owner)
            return pb.GrantLeaseResponse()

    async def RenewLease(
        self, request: pb.RenewLeaseRequest, context: Context
    ) -> pb.RenewLeaseResponse:
        if (lease := self._leases.get(request.name)) is None:
            # Not logged: every worker is asked, and all but one answer so.
            await context.abort(*status_of(NotFoundError("no such lease")))
        lease.expiry.cancel()
        lease.expiry = self._expire(request.name, lease.seconds)
        return pb.RenewLeaseResponse(history=lease.history)

    async def EndLease(self, request: pb.EndLeaseRequest, context: Context) -> pb.EndLeaseResponse:
        self._end(request.name)
        return pb.EndLeaseResponse()

    def _lack(self, owner: str, size: int, without: bytes = b"") -> str | None:
        """The limit that one more lease would pass, with the lease named `without` gone."""
        counts: Counter[str] = Counter()
        held: Counter[str] = Counter()
        for name, lease in self._leases.items():
            if name != without:
                counts[lease.owner] += 1
                held[lease.owner] += len(lease.history)
        if not has_room(counts, owner, limits.MAX_CONTEXTS):
            return f"{limits.MAX_CONTEXTS} contexts"
        if not has_bytes(held, owner, size, limits.MAX_LEASED_BYTES):
            return f"{limits.MAX_LEASED_BYTES} bytes of contexts"
        return None

    def _expire(self, name: bytes, seconds: int) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._end, name)

    def _end(self, name: bytes) -> None:
        if lease := self._leases.pop(name, None):
            lease.expiry.cancel()
            self._engine.unfavour(lease.block_keys)
