"""An engine behind a server, and the WorkerService through which gateways watch it."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.engine import Engine
from kvrelay.rpc.calls import Context
from kvrelay.rpc.server import Server
from kvrelay.rpc.worker_messages import fingerprint_to_proto
from kvrelay.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.worker.metrics import WorkerMetrics
from kvrelay.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_ROLES = {"prefill": inference_pb2.WORKER_ROLE_PREFILL, "decode": inference_pb2.WORKER_ROLE_DECODE}


class WorkerServer:
    """Add the role's own service to `server`, then serve with `running`."""

    def __init__(self, role: str, engine: Engine, settings: WorkerSettings) -> None:
        self.name = settings.name
        self.fingerprint = engine.bundle.fingerprint
        self.position_bytes = engine.bundle.config.text.kv_bytes_per_position
        engine.images.warm()
        self.engine = AsyncEngine(engine)
        self.server = Server(f"{role} worker", settings.server)
        self.metrics = WorkerMetrics(self.engine.status, self.server.registry)
        self._role = _ROLES[role]
        self._numerics = engine.numerics
        self._context = engine.context
        self._speculates = engine.speculator is not None
        self.hang_seconds = settings.hang_seconds
        self.server.add(
            worker_pb2_grpc.add_WorkerServiceServicer_to_server, self, "kvrelay.v1.WorkerService"
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self.engine, self.server:
            watchdog = asyncio.create_task(self._watch_engine())
            try:
                yield
            finally:
                watchdog.cancel()

    async def GetWorkerStatus(
        self, request: worker_pb2.GetWorkerStatusRequest, context: Context
    ) -> worker_pb2.GetWorkerStatusResponse:
        status = self.engine.status()
        info = inference_pb2.WorkerInfo(
            role=self._role,
            name=self.name,
            pid=os.getpid(),
            state=self._state(),
            reason=self.server.calls.fault,
            active_requests=status.active,
            waiting_requests=status.waiting,
            kv_blocks_in_use=status.blocks_in_use,
            kv_blocks_total=status.blocks_total,
            numerics=self._numerics,
            context_length=self._context,
        )
        return worker_pb2.GetWorkerStatusResponse(
            info=info,
            fingerprint=fingerprint_to_proto(self.fingerprint),
            pending_positions=status.pending_positions,
            speculates=self._speculates,
        )

    async def LookupPrefix(
        self, request: worker_pb2.LookupPrefixRequest, context: Context
    ) -> worker_pb2.LookupPrefixResponse:
        cached = self.engine.cached_positions(list(request.block_keys))
        return worker_pb2.LookupPrefixResponse(cached_positions=cached)

    def _state(self) -> inference_pb2.WorkerState.ValueType:
        if self.server.calls.fault:
            return inference_pb2.WORKER_STATE_DOWN
        if self.server.calls.draining:
            return inference_pb2.WORKER_STATE_DRAINING
        return inference_pb2.WORKER_STATE_READY

    async def _watch_engine(self) -> None:
        """A process with a stuck engine still answers pings, so its streams are ended here."""
        calls = self.server.calls
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            healthy = self.engine.healthy(self.hang_seconds)
            if not healthy and not calls.fault:
                calls.fault = f"its engine died or has been stuck for {self.hang_seconds:g} s"
                log.error("not serving: %s", calls.fault)
                calls.end_all()
                await self.server.set_serving(False)
            elif healthy and calls.fault:
                calls.fault = ""
                log.warning("serving again: the engine has moved on")
                await self.server.set_serving(True)
