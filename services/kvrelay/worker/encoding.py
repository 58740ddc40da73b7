"""The worker of an embedder or a reranker. A text is a prompt with no answer, so both roles fit."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvrelay.core.fairness import Load
from kvrelay.engine.encoding import EncodingEngine
from kvrelay.rpc.calls import Context, caller_of
from kvrelay.rpc.public_messages import refuse_unknown_fields
from kvrelay.rpc.worker_messages import (
    fingerprint_from_proto,
    priority_from_proto,
    sequences_from_proto,
)
from kvrelay.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.worker.base import BaseWorker
from kvrelay.worker.settings import WorkerSettings


@asynccontextmanager
async def encoding_worker(
    role: str, engine: EncodingEngine, settings: WorkerSettings
) -> AsyncIterator["EncodingWorker"]:
    """Serve until the block is left."""
    worker = EncodingWorker(role, engine, engine.bundle, engine.arithmetic, settings)
    register = worker_pb2_grpc.add_EncodeServiceServicer_to_server
    worker.server.add(register, worker, "kvrelay.v1.EncodeService")
    worker.server.registry.register(_Metrics(engine))
    async with worker.running():
        yield worker


class EncodingWorker(BaseWorker[EncodingEngine]):
    async def Encode(
        self, request: worker_pb2.EncodeRequest, context: Context
    ) -> worker_pb2.EncodeResponse:
        calls = self.server.calls
        async with calls.unary(context, "Encode"), calls.admit():
            fingerprint_from_proto(request.fingerprint).require_same(self.fingerprint, "the worker")
            refuse_unknown_fields(request)
            sequences, priority = (
                sequences_from_proto(request),
                priority_from_proto(request.priority),
            )
            vectors = await self.engine.encode(
                sequences, caller_of(context), request.request, request.is_short, priority
            )
            return worker_pb2.EncodeResponse(vectors=vectors.astype("<f4", copy=False).tobytes())

    def _load(self) -> tuple[inference_pb2.WorkerInfo, int]:
        load = self.engine.load()
        info = inference_pb2.WorkerInfo(
            active_requests=load.active,
            context_length=self.engine.bundle.config.text.context,
        )
        return info, load.backlog

    def _low_load(self) -> Load:
        return self.engine.load(only_low=True)


class _Metrics(Collector):
    """Those of a generating worker's that apply, under the same names."""

    def __init__(self, engine: EncodingEngine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, load = self._engine, self._engine.load()
        yield GaugeMetricFamily("kvrelay_requests_active", "Requests held.", load.active)
        yield GaugeMetricFamily(
            "kvrelay_pending_positions", "Tokens not yet computed.", load.backlog
        )
        yield CounterMetricFamily(
            "kvrelay_computed_positions", "Tokens computed here.", engine.computed_tokens
        )
