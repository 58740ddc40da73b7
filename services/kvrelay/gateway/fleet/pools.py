"""The workers that this gateway knows, kept current by resolving names and polling."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from kvrelay.gateway.fleet.discovery import WorkerAddress
from kvrelay.gateway.fleet.remote_worker import RemoteWorker
from kvrelay.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class WorkerPool:
    """The workers of one role. `connect` makes the worker for an address."""

    def __init__(
        self,
        role: pb.WorkerRole.ValueType,
        targets: Sequence[WorkerAddress],
        connect: Callable[[pb.WorkerRole.ValueType, str], RemoteWorker],
    ) -> None:
        self._role = role
        self._connect = connect
        self._addresses: dict[WorkerAddress, list[str]] = {target: [] for target in targets}
        self._workers: dict[str, RemoteWorker] = {}

    @property
    def workers(self) -> list[RemoteWorker]:
        return list(self._workers.values())

    def ready(self) -> list[RemoteWorker]:
        return [worker for worker in self._workers.values() if worker.ready]

    def answering(self) -> list[RemoteWorker]:
        """The ready workers, and those that drain."""
        return [worker for worker in self._workers.values() if not worker.is_down]

    def holding(self, positions: int) -> list[RemoteWorker]:
        """The ready workers whose context has room for a token after this many."""
        return [worker for worker in self.ready() if worker.context > positions]

    def least_context(self) -> int | None:
        """Those that are down count too, so that an answer's length does not hang on a crash."""
        return min(
            (w.context for w in self._workers.values() if w.listed and w.context), default=None
        )

    def describe(self) -> list[pb.WorkerInfo]:
        """Every worker, and a row for each name that stands for none."""
        rows = [self._workers[address].describe() for address in sorted(self._workers)]
        reason = "the name resolves to no address"
        return rows + [
            pb.WorkerInfo(
                role=self._role, address=str(target), state=pb.WORKER_STATE_DOWN, reason=reason
            )
            for target, addresses in self._addresses.items()
            if not addresses
        ]

    async def refresh(self) -> None:
        """Resolve every name again, and add and remove workers to match."""
        await asyncio.gather(*map(self._resolve, self._addresses))
        listed = {address for addresses in self._addresses.values() for address in addresses}
        for address in listed - self._workers.keys():
            self._workers[address] = self._connect(self._role, address)
        for address, worker in list(self._workers.items()):
            worker.listed = address in listed
            # Kubernetes unlists a pod as it starts to drain, so its open streams must go on.
            if not worker.listed and not worker.attempts:
                logger.info("%s is no longer listed", worker)
                await self._workers.pop(address).close()

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self.workers))

    async def _resolve(self, target: WorkerAddress) -> None:
        try:
            self._addresses[target] = await target.resolve()
        except OSError as error:
            # An outage of DNS is no reason to drop healthy workers.
            logger.warning("cannot resolve %s, so its last addresses stay: %s", target, error)


class Fleet:
    def __init__(self, prefill: WorkerPool, decode: WorkerPool) -> None:
        self.prefill = prefill
        self.decode = decode

    @asynccontextmanager
    async def watching(self, resolve_interval: float) -> AsyncIterator[None]:
        """Keep the pools current. On entry, every worker found has been asked once."""
        pools = self.prefill, self.decode
        tasks: list[asyncio.Task[None]] = []
        try:
            await asyncio.gather(*(pool.refresh() for pool in pools))
            tasks += [asyncio.create_task(_follow(pool, resolve_interval)) for pool in pools]
            await self.poll()
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.gather(*(pool.close() for pool in pools))

    async def poll(self) -> None:
        """Ask every worker for its status now, without waiting long for a frozen one."""
        polls = (worker.poll() for worker in self.prefill.workers + self.decode.workers)
        with suppress(TimeoutError):
            # The poll of a worker that leaves meanwhile is cancelled, and the caller must not be.
            await asyncio.wait_for(asyncio.gather(*polls, return_exceptions=True), _POLL_SECONDS)

    def describe(self) -> list[pb.WorkerInfo]:
        return self.prefill.describe() + self.decode.describe()


async def _follow(pool: WorkerPool, interval: float) -> None:
    while True:
        await asyncio.sleep(interval)
        await pool.refresh()
