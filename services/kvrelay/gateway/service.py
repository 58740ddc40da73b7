"""The gateway as a process: its fleet, its gRPC server and its HTTP adapter."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

from kvrelay.core.bundle import Bundle
from kvrelay.core.sampling_defaults import describe
from kvrelay.gateway.base import BaseGateway
from kvrelay.gateway.encoding import EncodingGateway
from kvrelay.gateway.failover import GatewayState
from kvrelay.gateway.fleet.pools import Fleet, WorkerAddress, WorkerPool
from kvrelay.gateway.fleet.remote_worker import ROLE_NAMES, STATE_NAMES, RemoteWorker
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.grpc.encoding import EncodingServicer
from kvrelay.gateway.grpc.generation import GenerationServicer
from kvrelay.gateway.grpc.servicer import SERVICE, InferenceServicer
from kvrelay.gateway.keys import ApiKeys
from kvrelay.gateway.metrics import GatewayMetrics
from kvrelay.gateway.quarantine import Quarantine
from kvrelay.gateway.settings import GatewaySettings
from kvrelay.prompt.encoder_prompter import EncoderPrompter
from kvrelay.prompt.prompter import Prompter
from kvrelay.rpc.calls import CallCheck
from kvrelay.rpc.server import Server, serve_until_stopped
from kvrelay.rpc.settings import ClusterSecret, ServerSettings, Tls, is_loopback
from kvrelay.rpc.transport import open_channel
from kvrelay.v1 import inference_pb2 as pb

logger = logging.getLogger(__name__)

# A connection may open this many calls beyond --max-requests. Further ones wait in the client,
# where they delay nobody else.
_SPARE_STREAMS = 64

AnyPrompter = Prompter | EncoderPrompter


@dataclass(frozen=True)
class GatewayPlan:
    """`server.tls` secures the public ports, and the `worker_` fields the calls to workers."""

    prefill: Sequence[WorkerAddress]
    decode: Sequence[WorkerAddress]
    server: ServerSettings = field(default_factory=ServerSettings)
    settings: GatewaySettings = field(default_factory=GatewaySettings)
    keys: ApiKeys = field(default_factory=ApiKeys)
    worker_tls: Tls | None = None
    worker_secret: ClusterSecret | None = None
    http_port: int | None = None


@dataclass(frozen=True)
class RunningGateway:
    gateway: BaseGateway
    server: Server
    http_port: int | None


async def run_gateway(bundle: Bundle, prompter: AnyPrompter, plan: GatewayPlan) -> None:
    """Serve until told to stop, then drain."""
    if isinstance(prompter, Prompter):
        logger.info("sampling defaults: %s", describe(prompter.sampling_defaults))
    if not (bundle.reader_version or bundle.generation_config):
        logger.info(
            "this bundle does not hold the model's own sampling defaults; "
            "give --sampling-defaults, or export the model again"
        )
    async with open_gateway(bundle, prompter, plan) as running:
        await serve_until_stopped(running.server, http_port=running.http_port)


@asynccontextmanager
async def open_gateway(
    bundle: Bundle, prompter: AnyPrompter, plan: GatewayPlan
) -> AsyncIterator[RunningGateway]:
    key_check = CallCheck(
        lambda authorization: plan.keys.holder(authorization) is not None,
        "a valid API key is needed, as the metadata `authorization: Bearer KEY`",
        lambda error: gateway.metrics.count_failure(error),
    )
    server = Server(
        "gateway",
        plan.server,
        public=True,
        interceptors=[key_check] if plan.keys.required else [],
        max_streams=plan.settings.max_requests + _SPARE_STREAMS,
    )
    settings = plan.settings
    if settings.allowed_hosts is None and not plan.keys.required and is_loopback(plan.server.host):
        # With no API keys, only the Host check stops DNS rebinding from a web page.
        settings = replace(settings, allowed_hosts=(plan.server.host.lower(),))
    fleet = _make_fleet(bundle, plan)
    state = GatewayState(bundle, fleet, settings, GatewayMetrics(server.registry), Quarantine())
    gateway: Gateway | EncodingGateway
    servicer: GenerationServicer | EncodingServicer
    if isinstance(prompter, EncoderPrompter):
        gateway = EncodingGateway(prompter, state, server.calls)
        servicer = EncodingServicer(gateway, server.calls, plan.keys)
    else:
        prompter.warm()
        gateway = Gateway(prompter, state, server.calls)
        servicer = GenerationServicer(gateway, server.calls, plan.keys)
    server.add(InferenceServicer.add_to, servicer, SERVICE.full_name)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(fleet.watching(plan.settings.resolve_interval))
        await stack.enter_async_context(server)
        await _report(gateway, server)
        reporter = asyncio.create_task(_keep_reporting(gateway, server))
        stack.callback(reporter.cancel)
        http_port = None
        if plan.http_port is not None:
            # Imported late: FastAPI would double the start-up time of a gateway without HTTP.
            from kvrelay.gateway.http.server import serve_http

            http = serve_http(gateway, plan.keys, plan.server.host, plan.http_port, plan.server.tls)
            http_port = await stack.enter_async_context(http)
        if plan.keys.required and not (plan.server.tls or is_loopback(plan.server.host)):
            logger.warning("API keys travel in the clear unless a proxy adds TLS; set --tls-cert")
        yield RunningGateway(gateway, server, http_port)


def _make_fleet(bundle: Bundle, plan: GatewayPlan) -> Fleet:
    def connect(role: pb.WorkerRole.ValueType, address: str) -> RemoteWorker:
        channel = open_channel(address, plan.worker_tls, plan.worker_secret)
        return RemoteWorker(role, address, channel, bundle, plan.settings)

    return Fleet(
        WorkerPool(pb.WORKER_ROLE_PREFILL, plan.prefill, connect),
        WorkerPool(pb.WORKER_ROLE_DECODE, plan.decode, connect),
    )


async def _keep_reporting(gateway: BaseGateway, server: Server) -> None:
    logged = None
    while True:
        if (context := gateway.fleet.decode.least_context()) not in (None, logged):
            logger.info(
                "the context is %s positions: the least of the decode workers'", f"{context:,}"
            )
            logged = context
        await asyncio.sleep(gateway.settings.poll_interval)
        await _report(gateway, server)


async def _report(gateway: BaseGateway, server: Server) -> None:
    """Without a worker to answer, the gateway is not serving, so that a balancer tries another."""
    await server.set_serving(gateway.ready)
    rows = gateway.fleet.describe()
    for role, role_name in ROLE_NAMES.items():
        for state, state_name in STATE_NAMES.items():
            count = sum(row.role == role and row.state == state for row in rows)
            gateway.metrics.workers.labels(role_name, state_name).set(count)
