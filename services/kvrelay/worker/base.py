"""An engine of either kind behind a server, and the status through which gateways watch it."""

import asyncio
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Generic, Protocol, TypeVar

from kvrelay.core.adapters import ServedAdapter
from kvrelay.core.bundle import Bundle
from kvrelay.core.fairness import Load
from kvrelay.core.version import VERSION
from kvrelay.engine.self_test import Arithmetic
from kvrelay.rpc.calls import Context
from kvrelay.rpc.server import Server
from kvrelay.rpc.worker_messages import fingerprint_to_proto
from kvrelay.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.worker.prompt_files import prompt_files
from kvrelay.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25
_SUSPECTS_SECONDS = 0.05  # for the suspects in a hang to end with their own status, ahead of others
_ROLES = {"prefill": inference_pb2.WORKER_ROLE_PREFILL, "decode": inference_pb2.WORKER_ROLE_DECODE}


class Watched(Protocol):
    dead: bool

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *exception: object) -> None: ...

    def healthy(self, hang_seconds: float) -> bool: ...

    def fail_stuck_requests(self) -> None: ...


E = TypeVar("E", bound=Watched)


class BaseWorker(ABC, Generic[E]):
    """Add the worker's own service to `server`, then serve with `running`."""

    def __init__(
        self, role: str, engine: E, bundle: Bundle, arithmetic: Arithmetic, settings: WorkerSettings
    ) -> None:
        self.name, self.engine, self.numerics = settings.name, engine, arithmetic.numerics
        self._arithmetic = arithmetic
        self.fingerprint = bundle.serving_fingerprint
        self.server = Server(f"{role} worker", settings.server)
        self.hang_seconds = settings.hang_seconds
        self.adapters: Sequence[ServedAdapter] = ()
        self._bundle, self._model_name = bundle, settings.model_name or bundle.name
        self._role = _ROLES[role]
        self.server.add(
            worker_pb2_grpc.add_WorkerServiceServicer_to_server, self, "kvrelay.v1.WorkerService"
        )

    @abstractmethod
    def _load(self) -> tuple[inference_pb2.WorkerInfo, int]:
        """What its engine holds and can hold, and how many positions it has yet to compute."""

    @abstractmethod
    def _low_load(self) -> Load:
        """The part of that which has low priority."""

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
        (info, pending), low = self._load(), self._low_load()
        info.role, info.name, info.pid = self._role, self.name, os.getpid()
        info.state, info.numerics, info.model = self._state(), self.numerics, self._model_name
        info.self_test_failure = self._arithmetic.failure
        info.instruction_set = self._arithmetic.instruction_set
        info.reason = self.server.calls.fault or ("its engine died" if self.engine.dead else "")
        return worker_pb2.GetWorkerStatusResponse(
            info=info,
            fingerprint=fingerprint_to_proto(self.fingerprint),
            pending_positions=pending,
            low=worker_pb2.Load(
                active_requests=low.active,
                waiting_requests=low.waiting,
                pending_positions=low.backlog,
            ),
            version=VERSION,
            encodes=self._bundle.config.encoder is not None,
            adapters=[worker_pb2.Adapter(name=it.name, digest=it.digest) for it in self.adapters],
        )

    async def LookupPrefix(
        self, request: worker_pb2.LookupPrefixRequest, context: Context
    ) -> worker_pb2.LookupPrefixResponse:
        """A worker with no prefix cache holds nothing of any prompt."""
        return worker_pb2.LookupPrefixResponse()

    async def GetPromptFiles(
        self, request: worker_pb2.GetPromptFilesRequest, context: Context
    ) -> None:
        async with self.server.calls.unary(context):
            for piece in prompt_files(self._bundle, self.adapters, request.adapter):
                await context.write(piece)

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
