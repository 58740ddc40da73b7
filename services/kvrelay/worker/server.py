"""An engine behind a server, and the WorkerService through which gateways watch it."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sized
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.metadata import version

from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import BLOCK_SIZE, KVDType
from kvrelay.core.job import Job
from kvrelay.core.version import VERSION
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.cache.disk import DiskTier
from kvrelay.engine.capacity import whole_layout
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Sequence
from kvrelay.kv.block_files import NO_SPACE, SUBFOLDER, BlockFiles, file_bytes, make_private_folder
from kvrelay.rpc.calls import Context
from kvrelay.rpc.server import Server
from kvrelay.rpc.settings import StartupError
from kvrelay.rpc.tracing import span
from kvrelay.rpc.worker_messages import fingerprint_to_proto
from kvrelay.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.worker.metrics import DiskMetrics, WorkerMetrics
from kvrelay.worker.settings import DiskSettings, WorkerSettings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_DISK_LOOKUP_SECONDS = 0.1  # well within the time that a gateway gives a lookup
_SUSPECTS_SECONDS = 0.05  # for the suspects in a hang to end with their own status, ahead of others
_ROLES = {"prefill": inference_pb2.WORKER_ROLE_PREFILL, "decode": inference_pb2.WORKER_ROLE_DECODE}


class WorkerServer:
    """Add the role's own service to `server`, then serve with `running`."""

    def __init__(self, role: str, engine: Engine, settings: WorkerSettings) -> None:
        self.name = settings.name
        self.fingerprint = engine.bundle.serving_fingerprint
        self.cache = engine.cache
        engine.images.warm()
        disk = open_disk(engine, settings.disk) if settings.disk else None
        self.engine = AsyncEngine(engine, disk)
        self.server = Server(f"{role} worker", settings.server)
        self.metrics = WorkerMetrics(self.engine.status, self.server.registry)
        if disk:
            self.server.registry.register(DiskMetrics(disk.files))
        self.leases: Sized = ()  # a decode worker's
        self._role = _ROLES[role]
        self.numerics = engine.numerics
        self._context = engine.context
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

    @asynccontextmanager
    async def reserve(self, job: Job, age: float, caller: str) -> AsyncIterator[Sequence]:
        """`AsyncEngine.reserve`, with the wait traced as a span of its own."""
        async with AsyncExitStack() as held:
            with span("queue"):
                sequence = await held.enter_async_context(self.engine.reserve(job, age, caller))
            yield sequence

    async def GetWorkerStatus(
        self, request: worker_pb2.GetWorkerStatusRequest, context: Context
    ) -> worker_pb2.GetWorkerStatusResponse:
        status = self.engine.status()
        info = inference_pb2.WorkerInfo(
            role=self._role,
            name=self.name,
            pid=os.getpid(),
            state=self._state(),
            reason=self.server.calls.fault or ("its engine died" if self.engine.dead else ""),
            active_requests=status.active,
            waiting_requests=status.waiting,
            kv_blocks_in_use=status.blocks_in_use,
            kv_blocks_total=status.blocks_total,
            numerics=self.numerics,
            kv_dtype=self.cache.layout.dtype,
            context_length=self._context,
            contexts=len(self.leases),
        )
        return worker_pb2.GetWorkerStatusResponse(
            info=info,
            fingerprint=fingerprint_to_proto(self.fingerprint),
            pending_positions=status.pending_positions,
            version=VERSION,
        )

    async def LookupPrefix(
        self, request: worker_pb2.LookupPrefixRequest, context: Context
    ) -> worker_pb2.LookupPrefixResponse:
        keys, on_disk = list(request.block_keys), 0
        cached, coming = self.cache.longest_hit(keys), self.engine.coming_positions(keys)
        if disk := self.engine.disk:
            with suppress(TimeoutError):
                counting = asyncio.wrap_future(disk.count(keys[cached:]))
                on_disk = await asyncio.wait_for(counting, _DISK_LOOKUP_SECONDS)
        return worker_pb2.LookupPrefixResponse(
            cached_positions=cached * BLOCK_SIZE,
            stored_positions=(cached + on_disk) * BLOCK_SIZE,
            coming_positions=coming,
        )

    def _state(self) -> inference_pb2.WorkerState.ValueType:
        if self.server.calls.fault or self.engine.dead:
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
                await self.server.set_serving(False)
                self.engine.fail_stuck_requests()
                await asyncio.sleep(_SUSPECTS_SECONDS)
                calls.end_all()
            elif healthy and calls.fault:
                calls.fault = ""
                log.warning("serving again: the engine has moved on")
                await self.server.set_serving(True)


def prepare_disk(bundle: Bundle, settings: DiskSettings, dtype: KVDType | None = None) -> None:
    """Refuse settings that could never work. A disk that is only full may have room later."""
    layout = whole_layout(bundle, dtype)
    if settings.max_bytes < (least := file_bytes(layout.block_bytes) * (1 + layout.state_blocks)):
        what = "a block and a snapshot" if layout.state_blocks else "a block"
        raise StartupError(f"--kv-disk-size must hold {what} of this model: {least:,} bytes")
    folder = settings.folder / SUBFOLDER
    try:
        make_private_folder(folder)
        folder.chmod(0o700)  # which also fails if it is another user's, or read-only
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise StartupError(f"cannot keep KV in {folder}: {error.strerror}") from error


def open_disk(engine: Engine, settings: DiskSettings) -> DiskTier:
    # Another release may round, or resize an image, in another way.
    releases = f"kvrelay-{VERSION} pillow-{version('pillow')}"
    groups = [[shape.layers for shape in group.shapes] for group in engine.layout.groups]
    identity = f"{engine.bundle.serving_fingerprint.digest} {engine.numerics} {releases} {groups}"
    files = BlockFiles(settings.folder, settings.max_bytes, identity, engine.layout.block_bytes)
    return DiskTier(engine.cache, engine.pool, files, engine.numerics)
