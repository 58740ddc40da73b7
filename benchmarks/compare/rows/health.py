"""The slowest health check during the largest image prefill.

A 2048x2048 image at high detail, 17 tiles, goes to one prefill and one decode worker. Until it is
answered, the gateway and both workers are each checked, with 50 ms between checks.
"""

import asyncio
import random
import time

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.compare.arena import Arena
from benchmarks.compare.results import Goal, Line, Side
from benchmarks.compare.servers import PATIENCE, KvrelayConfig
from benchmarks.compare.setup import BenchmarkError
from kvrelay.bench.workloads import QUESTION, picture
from kvrelay.client import Answer, Image

_LIMIT_MS = 500.0


async def health(arena: Arena) -> list[Line]:
    server = await arena.kvrelay(KvrelayConfig(arena.setup.vision, 1, 2, split=True))
    addresses: dict[str, str] = {
        worker.role: worker.address for worker in await server.client.status()
    }
    services = {"gateway": server.address, **addresses}
    image = Image(picture(random.Random(), (2048, 2048)), "high")
    await arena.settle()
    answer = asyncio.create_task(server.client.generate(QUESTION, images=image, max_tokens=1))
    slowest = await asyncio.gather(*(_slowest(each, answer) for each in services.values()))
    arena.notes["prompt tokens"] = (await answer).stats.prompt_tokens
    arena.notes["slowest, ms"] = dict(zip(services, map(round, slowest), strict=True))
    sides = Side("slowest", [max(slowest)]), Side("limit", [_LIMIT_MS])
    return [Line("Health check during a 17-tile prefill", "ms", *sides, Goal(at_most=1.0))]


async def _slowest(address: str, answer: asyncio.Task[Answer]) -> float:
    slowest = 0.0
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        while not answer.done():
            began = time.perf_counter()
            reply = await check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
            slowest = max(slowest, time.perf_counter() - began)
            if reply.status != health_pb2.HealthCheckResponse.SERVING:
                raise BenchmarkError(f"{address} reported itself not serving")
            await asyncio.wait([answer], timeout=0.05)
    return slowest * 1000
