import asyncio
import weakref

import grpc
import pytest

from kvrelay import client
from kvrelay.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from kvrelay.core.limits import MAX_REQUEST_BYTES
from kvrelay.rpc.settings import ServerSettings
from kvrelay.rpc.transport import open_channel
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.scripted_worker import Cue


async def test_ten_times_capacity_is_refused_while_the_admitted_are_still_held(bench):
    await bench.start(max_requests=4)
    go = asyncio.Event()
    bench.decode[0].cues.extend([Cue(go)] * 4)
    calls = [asyncio.create_task(bench.client.generate("Hi", max_tokens=3)) for _ in range(40)]

    await bench.until(lambda: sum(call.done() for call in calls) == 36)
    go.set()
    results = await asyncio.gather(*calls, return_exceptions=True)

    assert sum(isinstance(result, client.OverloadedError) for result in results) == 36
    assert sum(isinstance(result, client.Answer) for result in results) == 4
    assert bench.metric("requests_total", outcome="resource_exhausted") == 36


async def test_held_bytes_are_bounded_too(bench):
    await bench.start(max_held_bytes=1000)
    async with bench.gateway.generate(bench.request(prompt="a " * 300)):
        with pytest.raises(OverloadedError, match="memory"):
            await bench.ask(prompt="b " * 300)
        assert (await bench.ask())[0] == bench.expected()


async def test_a_request_too_large_on_its_own_is_invalid_and_not_an_overload(bench):
    await bench.start()
    with pytest.raises(InvalidRequestError):
        await bench.ask(prompt="a" * 100_000_000)


async def test_a_reader_that_stalls_loses_its_place_and_is_told_so(bench):
    await bench.start(max_requests=1, unread_seconds=0.5)
    bench.decode[0].cues.append(Cue(asyncio.Event(), 5))

    async with bench.gateway.generate(bench.request()) as stalled:
        await bench.until_idle()
        with pytest.raises(OverloadedError, match="unread"):
            async for _ in stalled:
                pass


async def test_waiting_for_a_slow_worker_is_not_a_stall(bench):
    await bench.start(unread_seconds=0.3)
    go = asyncio.Event()
    bench.decode[0].cues.append(Cue(go, 2))
    asyncio.get_running_loop().call_later(1, go.set)

    assert (await bench.ask())[0] == bench.expected()


@pytest.mark.parametrize("finishes", [True, False])
async def test_a_drain_refuses_new_requests_and_waits_a_while_for_open_ones(bench, finishes):
    await bench.start(plan={"server": ServerSettings(drain_seconds=120 if finishes else 0)})
    go = asyncio.Event()
    bench.decode[0].cues.append(Cue(go, 2))
    asking = asyncio.create_task(bench.ask())
    await bench.until(lambda: bench.decode[0].requests)

    draining = asyncio.create_task(bench.server.drain())
    await bench.until(lambda: not bench.gateway.ready)
    with pytest.raises(UnavailableError, match="shutting down"):
        await bench.ask()

    if finishes:
        assert not draining.done()
        go.set()
        assert (await asking)[0] == bench.expected()
    else:
        with pytest.raises(UnavailableError, match="shutting down"):
            await asking
    await draining


async def test_a_request_holds_its_place_while_it_arrives_and_the_next_is_not_read(bench):
    await bench.start(max_requests=1)
    async with open_channel(bench.server.address) as channel:
        generate = channel.stream_stream("/kvrelay.v1.InferenceService/Generate")
        first = generate()
        await bench.until(lambda: bench.metric("active_requests"))

        assert await generate().code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        await first.done_writing()
        assert await first.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_a_message_past_the_size_limit_is_refused(bench, caplog):
    await bench.start()
    with pytest.raises(client.InvalidRequestError, match="too large"):
        await bench.client.generate("Hi", images=bytes(MAX_REQUEST_BYTES + 1))

    await bench.until_idle()
    assert "Traceback" not in caplog.text


async def test_the_prompt_of_a_client_that_never_reads_is_let_go(bench, monkeypatch):
    await bench.start(plan={"server": ServerSettings(unread_seconds=1)})
    resolve, requests = bench.prompter.resolve, []
    monkeypatch.setattr(
        bench.prompter, "resolve", lambda r, p: requests.append(weakref.ref(r)) or resolve(r, p)
    )
    window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
    options = [*window, ("grpc.enable_http_proxy", 0)]

    async with grpc.aio.insecure_channel(bench.server.address, options) as channel:
        call = InferenceServiceStub(channel).Generate(pb.GenerateRequest(text="Hi"))
        await bench.until(lambda: bench.metric("requests_total", outcome="aborted"))
        await bench.until(lambda: requests[0]() is None)

        assert not call.done()
