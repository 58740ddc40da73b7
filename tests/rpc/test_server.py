"""What every server does, over real sockets."""

import asyncio
import logging
from dataclasses import replace

import grpc
import httpx
import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvrelay.core import errors, limits
from kvrelay.rpc import errors as rpc_errors
from kvrelay.rpc.errors import error_from_rpc, prefill_at_fault
from kvrelay.rpc.logs import REQUEST_ID_KEY, request_id, request_metadata, request_scope
from kvrelay.rpc.settings import StartupError, Tls
from kvrelay.rpc.transport import MAX_INTERNAL_BYTES, open_channel
from kvrelay.v1 import worker_pb2
from tests.rpc.stand_in import (
    NOT_SERVING,
    SERVICE,
    SERVING,
    TOKEN,
    ask,
    decode,
    health_of,
    one_token_then_quiet,
    serving,
)
from tests.support.certificates import Authority

Code = grpc.StatusCode


async def failure_of(error):
    async def handler(send):
        await send(TOKEN)
        raise error

    async with serving(handler) as server:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await ask(server.address)
    return caught.value


async def test_health_and_reflection_list_the_service():
    async with serving() as server, open_channel(server.address) as channel:
        assert await health_of(server.address) == SERVING
        assert await health_of(server.address, SERVICE) == SERVING
        question = reflection_pb2.ServerReflectionRequest(list_services="")
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([question])
        [answer] = [each async for each in call]
    names = {service.name for service in answer.list_services_response.service}
    assert {SERVICE, "grpc.health.v1.Health"} <= names


@pytest.mark.parametrize("which", ["port", "health_port", "metrics_port"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_used_port_is_refused(which, host):
    async with serving() as first:
        with pytest.raises(StartupError, match=f"{host}:{first.port}: Address already in use"):
            async with serving(host=host, **{which: first.port}):
                pass
        assert await ask(first.address) == [TOKEN]


async def test_calls_bypass_proxy_variables(monkeypatch):
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0) as proxy:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        async with serving() as server:
            assert await ask(server.address) == [TOKEN]
            async with grpc.aio.insecure_channel(server.address) as ordinary:
                with pytest.raises(grpc.aio.AioRpcError):
                    await decode(ordinary).read()


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (errors.InvalidRequestError, Code.INVALID_ARGUMENT),
        (errors.MismatchError, Code.FAILED_PRECONDITION),
        (errors.DamagedKVError, Code.DATA_LOSS),
        (errors.OverloadedError, Code.RESOURCE_EXHAUSTED),
        (errors.PreemptedError, Code.ABORTED),
        (errors.UnavailableError, Code.UNAVAILABLE),
        (errors.ComputeError, Code.INTERNAL),
        (rpc_errors.DrainingError, Code.UNAVAILABLE),
    ],
)
@pytest.mark.parametrize("from_prefill", [False, True])
async def test_an_error_crosses_a_hop_unchanged(kind, code, from_prefill):
    error = kind("the cause")
    failure = await failure_of(rpc_errors.PrefillFailedError(error) if from_prefill else error)
    back = error_from_rpc(failure, "the peer")
    assert (failure.code(), type(back), str(back)) == (code, kind, "the cause")
    assert prefill_at_fault(failure) == from_prefill


@pytest.mark.parametrize("value", ["x", "猫", "\ud83d", "\r\n%"])
async def test_a_huge_message_keeps_its_true_status(value):
    failure = await failure_of(errors.InvalidRequestError("bad " + value * 100_000))
    assert failure.code() is Code.INVALID_ARGUMENT
    assert failure.details().startswith("bad ") and len(failure.details()) < 800
    assert "\n" not in failure.details()


async def test_an_unexpected_fault_is_logged_and_not_sent(caplog):
    failure = await failure_of(KeyError("private detail"))
    assert isinstance(error_from_rpc(failure, "the peer"), rpc_errors.InternalError)
    assert "private detail" not in failure.details()
    assert "private detail" in caplog.text


async def test_a_refusal_that_quotes_the_prompt_is_not_logged(caplog):
    caplog.set_level(logging.DEBUG, "kvrelay")
    await failure_of(errors.InvalidRequestError("bad 'my secret'"))
    assert "refused" in caplog.text and "my secret" not in caplog.text


async def test_an_unreachable_peer_is_reported_without_its_address():
    async with serving() as server:
        pass
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await ask(server.address)
    error = error_from_rpc(caught.value, "the decode worker")
    assert type(error) is errors.UnavailableError
    assert str(server.port) in caught.value.details() and str(server.port) not in str(error)


async def test_the_largest_request_passes_and_a_larger_one_is_not_overload():
    def request(size):
        return worker_pb2.DecodeRequest(prefill_address="x" * size)

    async with serving() as server:
        assert await ask(server.address, request=request(limits.MAX_REQUEST_BYTES)) == [TOKEN]
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await ask(server.address, request=request(MAX_INTERNAL_BYTES))
    assert isinstance(error_from_rpc(caught.value, "the peer"), errors.InvalidRequestError)


async def test_the_request_id_crosses_a_hop_unless_it_is_unsafe():
    seen = []

    async def handler(send):
        seen.append(request_id())

    async with serving(handler) as server:
        with request_scope() as ours:
            await ask(server.address, metadata=request_metadata())
        await ask(server.address, metadata=[(REQUEST_ID_KEY, "] forged line")])
    assert seen[0] == ours
    assert seen[1].isalnum() and seen[1] != ours
    assert request_id() == "-"


async def test_a_stream_that_nobody_reads_is_ended():
    released = asyncio.Event()
    bulky = worker_pb2.DecodeResponse(started=worker_pb2.Started(decode_worker="x" * 1_000_000))

    async def flood(send):
        try:
            for _ in range(200):
                await send(bulky)
        finally:
            released.set()

    async with (
        serving(flood, unread_seconds=0.3) as server,
        open_channel(server.address) as channel,
    ):
        call = decode(channel)
        await asyncio.wait_for(released.wait(), 60)
        with pytest.raises(grpc.aio.AioRpcError, match="went unread") as caught:
            async for _ in call:
                pass
    assert caught.value.code() is Code.ABORTED


async def test_a_drain_refuses_new_streams_and_waits_for_open_ones():
    finish = asyncio.Event()

    async def handler(send):
        await send(TOKEN)
        await finish.wait()
        await send(TOKEN)

    async with (
        serving(handler, drain_seconds=300) as server,
        open_channel(server.address) as channel,
    ):
        call = decode(channel)
        await call.read()
        drain = asyncio.create_task(server.drain())
        assert await health_of(server.address) == NOT_SERVING
        with pytest.raises(grpc.aio.AioRpcError, match="shutting down"):
            await ask(server.address)
        assert not drain.done()
        finish.set()
        assert await call.read() == TOKEN
        assert await call.code() is Code.OK
        await asyncio.wait_for(drain, 60)


async def test_a_drain_ends_the_streams_that_outlast_it():
    async with (
        serving(one_token_then_quiet, drain_seconds=0.05) as server,
        open_channel(server.address) as channel,
    ):
        call = decode(channel)
        await call.read()
        await server.drain()
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await call.read()
    assert isinstance(error_from_rpc(caught.value, "the peer"), rpc_errors.DrainingError)


async def test_each_server_has_its_own_metrics():
    async with serving(metrics_port=0) as used, serving() as idle:
        await ask(used.address)
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            page = await http.get(f"http://127.0.0.1:{used.metrics_port}/metrics")
    assert 'kvrelay_streams_total{code="OK"} 1.0' in page.text
    assert idle.registry.get_sample_value("kvrelay_streams_total", {"code": "OK"}) is None


async def test_mutual_tls_admits_only_its_own_authority_and_name(tmp_path):
    ours = Authority(tmp_path / "ours")
    tls = ours.issue()
    foreign = Authority(tmp_path / "theirs").issue()
    async with serving(tls=tls, health_port=0) as server:
        assert await ask(server.address, ours.issue("a-gateway")) == [TOKEN]
        for wrong in (
            None,
            replace(foreign, ca=ours.path),
            replace(tls, ca=foreign.ca),
            replace(tls, server_name="another"),
        ):
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await ask(server.address, wrong)
        anonymous = grpc.ssl_channel_credentials(ours.path.read_bytes())
        options = [("grpc.ssl_target_name_override", "kvrelay"), ("grpc.enable_http_proxy", 0)]
        async with grpc.aio.secure_channel(server.address, anonymous, options) as channel:
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await decode(channel).read()

        probes = f"127.0.0.1:{server.health_port}"
        assert await health_of(probes) == SERVING
        with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
            await ask(probes)
        await server.drain()
        assert await health_of(probes) == NOT_SERVING


def test_bad_certificate_files_are_named(tmp_path):
    authority = Authority(tmp_path)
    good, other = authority.issue(), authority.issue("other")
    for cert, key, ca, named in [
        (tmp_path / "missing.pem", good.key, None, "missing.pem"),
        (good.cert, other.key, None, "other.key"),
        (good.cert, good.key, other.key, "other.key is not a PEM certificate"),
    ]:
        with pytest.raises(StartupError, match=named):
            Tls(cert, key, ca)
