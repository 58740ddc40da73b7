"""Signals and keepalives, which need a process at the other end."""

import asyncio
import json
import signal
import sys
from contextlib import asynccontextmanager, suppress
from subprocess import PIPE

import grpc
import pytest

from kvrelay.rpc.transport import PING_EVERY_MS, PING_TIMEOUT_MS, open_channel
from tests.rpc import stand_in
from tests.rpc.stand_in import NOT_SERVING, TOKEN, decode, health_of, serving


@asynccontextmanager
async def started(mode, argument):
    """The process, and its first line."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, stand_in.__file__, mode, str(argument), stdin=PIPE, stdout=PIPE
    )
    try:
        yield process, json.loads(await process.stdout.readline())
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "the supervisor dies"])
async def test_a_stopped_server_moves_its_streams_and_exits_cleanly(how):
    async with started("serve", 0.2) as (process, ready), open_channel(ready["address"]) as channel:
        assert ready["pid"] == process.pid
        call = decode(channel)
        await call.read()
        if how.startswith("SIG"):
            process.send_signal(signal.Signals[how])
        else:
            process.stdin.close()
        with pytest.raises(grpc.aio.AioRpcError, match="shutting down"):
            await call.read()
        assert await process.wait() == 0


async def test_a_second_interrupt_cuts_the_drain_short():
    async with started("serve", 500) as (process, ready), open_channel(ready["address"]) as channel:
        call = decode(channel)
        await call.read()
        process.send_signal(signal.SIGINT)
        while await health_of(ready["address"]) != NOT_SERVING:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        process.send_signal(signal.SIGINT)
        with pytest.raises(grpc.aio.AioRpcError, match="shutting down"):
            await call.read()
        assert await process.wait() == 0


@pytest.mark.slow
async def test_keepalives_tell_a_frozen_peer_from_a_quiet_one():
    # Each case is mostly waiting, so they share the wait.
    await asyncio.gather(frozen_server(), frozen_caller(), quiet_server())


async def frozen_server():
    async with started("serve", 0) as (process, ready), open_channel(ready["address"]) as channel:
        call = decode(channel)
        await call.read()
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
            await asyncio.wait_for(call.read(), 30)
        # The call fails before its connection has closed, and a new one could still land on it.
        await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
        process.send_signal(signal.SIGCONT)
        assert await decode(channel, wait_for_ready=True).read() == TOKEN


async def frozen_caller():
    released = asyncio.Event()

    async def handler(send):
        try:
            await stand_in.one_token_then_quiet(send)
        finally:
            released.set()

    async with serving(handler) as server, started("call", server.address) as (process, _):
        process.send_signal(signal.SIGSTOP)
        await asyncio.wait_for(released.wait(), 30)


async def quiet_server():
    async def handler(send):
        await asyncio.sleep((2 * PING_EVERY_MS + PING_TIMEOUT_MS) / 1000)
        await send(TOKEN)

    async with serving(handler) as server:
        assert await stand_in.ask(server.address) == [TOKEN]
