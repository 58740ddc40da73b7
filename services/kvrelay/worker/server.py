"""What the two workers of a generating model share: an engine with its KV cache and disk tier."""

import asyncio
from collections.abc import AsyncIterator, Sized
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.metadata import version

from kvrelay.core.bundle import Bundle
from kvrelay.core.cache_layout import BLOCK_SIZE, KVDType
from kvrelay.core.fairness import Load
from kvrelay.core.job import Job
from kvrelay.core.version import VERSION
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.cache.disk import DiskTier
from kvrelay.engine.capacity import whole_layout
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Sequence
from kvrelay.kv.block_files import NO_SPACE, SUBFOLDER, BlockFiles, file_bytes, make_private_folder
from kvrelay.rpc.calls import Context
from kvrelay.rpc.settings import StartupError
from kvrelay.rpc.tracing import span
from kvrelay.v1 import inference_pb2, worker_pb2
from kvrelay.worker.base import BaseWorker
from kvrelay.worker.metrics import DiskMetrics, WorkerMetrics
from kvrelay.worker.settings import DiskSettings, WorkerSettings

_DISK_LOOKUP_SECONDS = 0.1  # well within the time that a gateway gives a lookup


class WorkerServer(BaseWorker[AsyncEngine]):
    def __init__(self, role: str, engine: Engine, settings: WorkerSettings) -> None:
        self.cache = engine.cache
        engine.images.warm()
        arithmetic = engine.arithmetic
        disk = (
            open_disk(engine, settings.disk) if settings.disk and not arithmetic.failure else None
        )
        super().__init__(role, AsyncEngine(engine, disk), engine.bundle, arithmetic, settings)
        self.adapters = engine.adapters
        self.metrics = WorkerMetrics(self.engine.status, self.server.registry)
        if disk:
            self.server.registry.register(DiskMetrics(disk.files))
        self.leases: Sized = ()  # a decode worker's
        self._context = engine.context

    @asynccontextmanager
    async def reserve(self, job: Job, age: float, caller: str) -> AsyncIterator[Sequence]:
        """`AsyncEngine.reserve`, with the wait traced as a span of its own."""
        async with AsyncExitStack() as held:
            with span("queue"):
                sequence = await held.enter_async_context(self.engine.reserve(job, age, caller))
            yield sequence

    def _load(self) -> tuple[inference_pb2.WorkerInfo, int]:
        status = self.engine.status()
        info = inference_pb2.WorkerInfo(
            active_requests=status.active,
            waiting_requests=status.waiting,
            kv_blocks_in_use=status.blocks_in_use,
            kv_blocks_total=status.blocks_total,
            kv_dtype=self.cache.layout.dtype,
            context_length=self._context,
            contexts=len(self.leases),
        )
        return info, status.pending_positions

    def _low_load(self) -> Load:
        return self.engine.engine.low_load()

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
    return DiskTier(engine.cache, engine.pool, files)
