"""Both Python clients go on by themselves when their gateway is lost."""

import asyncio
import time
from contextlib import suppress

import pytest

from kvrelay.client import AsyncClient, CancelledError, Client, UnavailableError
from tests.gateway.conftest import bench
from tests.support.scripted_worker import Cue
from tests.workers.fleet import until

__all__ = ["bench"]


class Wire:
    """A TCP relay to a gateway, whose connections can be broken and refused."""

    def __init__(self, port):
        self.port, self.is_up, self._writers = port, True, []

    async def relay(self, reader, writer):
        if not self.is_up:
            return writer.transport.abort()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._writers += writer, far_writer
        return await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    def cut(self):
        while self._writers:
            self._writers.pop().transport.abort()


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.transport.abort()


@pytest.fixture
async def wire(bench):
    await bench.start()
    wire = Wire(bench.server.port)
    async with await asyncio.start_server(wire.relay, "127.0.0.1", 0) as server:
        wire.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield wire
        wire.cut()


@pytest.fixture(params=["sync", "asyncio"])
async def start(request, wire):
    """Begins an answer, and gives its client, its stream, its tokens so far and its reader."""
    clients = []

    def start(timeout=None, **settings):
        is_sync, tokens = request.param == "sync", []
        clients.append((Client if is_sync else AsyncClient)(wire.address, **settings))
        stream = clients[-1].stream("Hello", max_tokens=10, timeout=timeout)

        def read():
            for delta in stream:
                tokens.extend(delta.token_ids)

        async def read_async():
            async for delta in stream:
                tokens.extend(delta.token_ids)

        reading = asyncio.ensure_future(asyncio.to_thread(read) if is_sync else read_async())
        return clients[-1], stream, tokens, reading

    yield start
    for client in clients:
        await close(client)


async def close(client):
    if closing := client.close():
        await closing


def stall(bench, *tokens):
    bench.decode[0].cues.extend(Cue(asyncio.Event(), count) for count in tokens)


async def test_a_stream_that_breaks_thrice_is_whole(bench, wire, start):
    stall(bench, None, 3, 4)
    _, stream, tokens, reading = start(timeout=500)
    for calls, count in (1, 0), (2, 3), (3, 7):
        await until(lambda: (len(bench.decode[0].requests), len(tokens)) == (calls, count))  # noqa: B023
        wire.cut()
    await reading

    answer, worker = stream.answer, bench.decode[0]
    bench.seed = answer.seed
    assert tokens == list(answer.token_ids) == bench.expected()
    assert (answer.stats.resumes, answer.stats.generated_tokens) == (2, 10)
    assert set(worker.request_ids) == {answer.request_id}
    assert all(400 < timeout < 510 for timeout in worker.timeouts)


@pytest.mark.slow
@pytest.mark.parametrize("bound", [{"resume_wait": 0}, {"resume_wait": 0.3}, {"timeout": 2}])
async def test_with_no_gateway_left_it_gives_up_and_keeps_its_text(bench, wire, start, bound):
    stall(bench, 3)
    _, stream, tokens, reading = start(**bound)
    await until(lambda: len(tokens) == 3)
    wire.is_up, began = False, time.monotonic()
    wire.cut()

    with pytest.raises(UnavailableError):
        await reading
    assert time.monotonic() - began < 30 and stream.text


@pytest.mark.parametrize("ending", ["cancel", "close", "return"])
async def test_while_it_waits(bench, wire, start, ending):
    stall(bench, 3)
    client, stream, tokens, reading = start()
    await until(lambda: len(tokens) == 3)
    wire.is_up = False
    wire.cut()
    await asyncio.sleep(0.1)

    if ending == "close":
        await close(client)
        with pytest.raises(CancelledError):
            await reading
    else:
        stream.cancel() if ending == "cancel" else setattr(wire, "is_up", True)
        await reading
    assert len(tokens) == (10 if ending == "return" else 3)


async def test_a_drain_s_end_is_resumed_and_its_refusal_is_soon_raised(bench, start, monkeypatch):
    monkeypatch.setattr("kvrelay.client.retries._REFUSED_WAIT_SECONDS", 0.2)
    monkeypatch.setattr("kvrelay.client.retries._REFUSAL_SECONDS", 60)
    stall(bench, 3)
    _, stream, tokens, reading = start()
    await until(lambda: len(tokens) == 3)
    await bench.server.calls.drain(0)
    with pytest.raises(UnavailableError, match="shutting down"):
        await start(resume_wait=600)[3]

    bench.server.calls.draining = False
    await reading
    assert (len(tokens), stream.answer.stats.resumes) == (10, 1)


async def test_what_a_live_gateway_gave_up_on_is_not_sent_again(bench, start):
    bench.decode[0].cues.extend([Cue("end", 1), *[Cue("end")] * 3])
    with pytest.raises(UnavailableError, match="gave up"):
        await start()[3]
    assert not bench.metric("resumes_total") and len(set(bench.decode[0].request_ids)) == 1
