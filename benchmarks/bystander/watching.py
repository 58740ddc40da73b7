"""The caller who only wants ordinary answers: one running stream, and short requests in turn."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable
from statistics import fmean
from typing import NamedTuple

import httpx

from benchmarks.bystander.hogs import HOST, Ports
from kvrelay.client import AsyncClient

SHORT_TOKENS = 16
STREAM_TOKENS = 400


class Times(NamedTuple):
    """In seconds. Means, since a median would hide a stall."""

    short: float
    slowest_short: float
    gap: float
    longest_gap: float


async def watch(ports: Ports, window: Awaitable[object]) -> Times:
    """Times of all that overlaps `window`, which begins once the stream runs. A refusal raises."""
    tokens: list[float] = []
    shorts: list[float] = []
    flowing, over = asyncio.Event(), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_stream(ports.grpc, tokens, flowing, over))
        await flowing.wait()
        tasks.create_task(_ask_in_turn(ports.http, shorts, over))
        await window
        over.set()
    gaps = [later - earlier for earlier, later in itertools.pairwise(tokens)]
    return Times(fmean(shorts), max(shorts), fmean(gaps), max(gaps))


async def _stream(
    port: int, tokens: list[float], flowing: asyncio.Event, over: asyncio.Event
) -> None:
    """One stream after another, so that the context stays alike. The waits between them count."""
    async with AsyncClient(f"{HOST}:{port}") as client:
        while True:
            async with client.stream(
                "A story.", max_tokens=STREAM_TOKENS, ignore_eos=True
            ) as stream:
                async for _ in stream:
                    tokens.append(time.perf_counter())
                    flowing.set()
                    if over.is_set():
                        return


async def _ask_in_turn(port: int, shorts: list[float], over: asyncio.Event) -> None:
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=None) as http:
        while not over.is_set():
            message = {
                "role": "user",
                "content": f"What comes after {secrets.randbelow(900) + 100}?",
            }
            body = {"messages": [message], "max_tokens": SHORT_TOKENS, "ignore_eos": True}
            began = time.perf_counter()
            reply = await http.post(f"http://{HOST}:{port}/v1/chat/completions", json=body)
            reply.raise_for_status()
            shorts.append(time.perf_counter() - began)
