"""The caller who sends the costly input. Each hog builds its input, and returns what sends it."""

import asyncio
import random
import resource
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

import httpx

from benchmarks.bystander import inputs
from kvrelay.client import AsyncClient, ClientError
from kvrelay.core import limits

HOST = "127.0.0.1"


class Ports(NamedTuple):
    grpc: int
    http: int


# Each gives how its request ended.
Sends = list[Awaitable[str]]


def many_scans(ports: Ports, client: AsyncClient) -> Sends:
    return [_ask(client, "What is this?", images=[inputs.jpeg_of_many_scans()])]


def flat_webp(ports: Ports, client: AsyncClient) -> Sends:
    return [_ask(client, "What is this?", images=[inputs.flat_webp()])]


def wide_schemas(ports: Ports, client: AsyncClient) -> Sends:
    shape = {"type": "json_schema", "json_schema": {"name": "wide", "schema": inputs.wide_schema()}}
    body = {"prompt": "In JSON:", "n": 16, "max_tokens": 16, "response_format": shape}
    return [_post(ports.http, body) for _ in range(4)]


def slow_regexes(ports: Ports, client: AsyncClient) -> Sends:
    return [
        _post(ports.http, {"prompt": "A", "regex": f"{inputs.SLOW_REGEX}{n}"}) for n in range(30)
    ]


def long_prompts(ports: Ports, client: AsyncClient) -> Sends:
    prompts = (random.choices(range(1000, 40_000), k=8000) for _ in range(10))
    return [_post(ports.http, {"prompt": prompt}) for prompt in prompts]


def slow_uploads(ports: Ports, client: AsyncClient) -> Sends:
    size = limits.MAX_REQUEST_BYTES
    head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {size}\r\n\r\n"
    start = head.encode() + b" " * (size - 1000)
    return [_hold(ports.http, start, drip=b" ") for _ in range(8)]


def idle_connections(ports: Ports, client: AsyncClient) -> Sends:
    return [_hold(ports.http, b"POST /v1/compl" * (number % 2)) for number in range(2500)]


def many_calls(ports: Ports, client: AsyncClient) -> Sends:
    return [_ask(client, f"Count from {number}.") for number in range(3000)]


HOGS: dict[str, tuple[str, Callable[[Ports, AsyncClient], Sends]]] = {
    "jpeg": ("A 64-megapixel JPEG with 5,000 scans", many_scans),
    "webp": ("A flat 64-megapixel WebP", flat_webp),
    "schemas": ("4 requests with `n` 16 and 2,400 optional properties", wide_schemas),
    "regexes": ("30 regexes that are too complex", slow_regexes),
    "prompts": ("10 prompts of 8,000 tokens", long_prompts),
    "uploads": ("8 uploads that stall near 64 MiB", slow_uploads),
    "connections": ("2,500 silent connections", idle_connections),
    "calls": ("3,000 gRPC calls at once", many_calls),
}


def run_hog(name: str, ports: Ports, seconds: float, parent: Connection) -> None:
    """A process's whole work: build the input, send it when told, and report how it ended."""

    async def run() -> None:
        async with AsyncClient(f"{HOST}:{ports.grpc}") as client:
            sends = HOGS[name][1](ports, client)
            parent.send("built")
            parent.recv()
            ended, left = await asyncio.wait([*map(asyncio.ensure_future, sends)], timeout=seconds)
            parent.send([task.result() for task in ended] + ["still open"] * len(left))
            for task in left:
                task.cancel()

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    asyncio.run(run())


async def _ask(client: AsyncClient, prompt: str, images: list[bytes] | None = None) -> str:
    try:
        await client.generate(prompt, images=images or (), max_tokens=16)
    except ClientError as error:
        return type(error).__name__
    return "answered"


async def _post(port: int, body: object) -> str:
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=None) as http:
        response = await http.post(f"http://{HOST}:{port}/v1/completions", json=body)
    return f"HTTP {response.status_code}"


async def _hold(port: int, start: bytes, drip: bytes = b"") -> str:
    """Send `start`, and then `drip` every 20 s, until the server answers or hangs up."""
    reader, writer = await asyncio.open_connection(HOST, port)
    writer.write(start)
    reply = asyncio.create_task(reader.readline())
    try:
        while not (await asyncio.wait([reply], timeout=20))[0]:
            writer.write(drip)
        return f"HTTP {reply.result().split()[1].decode()}" if reply.result() else "closed"
    except ConnectionError:
        return "closed"
    finally:
        reply.cancel()
        writer.transport.abort()
