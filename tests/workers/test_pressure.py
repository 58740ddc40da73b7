"""Full pools, full queues and readers that do not read."""

import asyncio
from dataclasses import replace

import grpc
from grpc import StatusCode

from kvrelay.rpc.errors import prefill_at_fault
from kvrelay.rpc.settings import ServerSettings
from kvrelay.rpc.worker_messages import decode_request, fingerprint_to_proto
from kvrelay.v1 import worker_pb2, worker_pb2_grpc
from tests.support.tiny_models import CONTEXT
from tests.workers.fleet import job_of, text, tokens_of, until


def narrow_channel(node):
    """With a small fixed window, so that gRPC's buffers do not hide a reader that is stuck."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    return grpc.aio.insecure_channel(node.address, [*options, ("grpc.enable_http_proxy", 0)])


async def test_a_full_pool_preempts_the_youngest_which_resumes_exactly(fleet):
    prefill, decode = await fleet.pair(contexts=1, prefix_cache=False)
    old, young = (job_of(text(CONTEXT // 2 - 10, seed), max_tokens=40) for seed in (1, 2))
    decode.brake.allow(0)
    go_on = asyncio.Event()
    proxy = await fleet.proxy(prefill, lambda _, events: [go_on, *events])
    # The young one arrives first, so that only their ages can explain the choice.
    young_call = decode.start(young, proxy)
    await until(lambda: decode.status.blocks_in_use)
    old_call = decode.start(old, proxy, age=500)
    await until(lambda: decode.status.blocks_in_use == decode.status.blocks_total)
    go_on.set()
    await young_call.read(), await old_call.read()
    decode.brake.allow()

    tokens = []
    try:
        while True:
            tokens += tokens_of([await young_call.read()])
    except grpc.aio.AioRpcError as failure:
        assert failure.code() is StatusCode.ABORTED and not prefill_at_fault(failure)
    rest = await decode.ask(replace(young, generated=tuple(token.id for token in tokens)), prefill)
    assert tokens + rest.tokens == await fleet.alone(young)
    assert tokens_of([await old_call.read() for _ in range(40)]) == await fleet.alone(old)
    assert decode.metric("preemptions_total") == 1


async def test_ten_times_capacity_is_refused_while_the_rest_are_served(fleet):
    prefill, decode = await fleet.prefill(), await fleet.decode(max_running=2, max_waiting=2)
    prefill.brake.allow(0)
    job = job_of(text(30))
    tasks = [asyncio.create_task(decode.ask(job, prefill)) for _ in range(40)]
    # No step has run, so the refusals cannot have waited for one.
    await until(lambda: sum(task.done() for task in tasks) + decode.status.active == 40)
    refused = [task.exception() for task in tasks if task.done()]
    assert 36 <= len(refused) < 40
    assert {(each.code(), prefill_at_fault(each)) for each in refused} == {
        (StatusCode.RESOURCE_EXHAUSTED, False)
    }
    admitted = [task for task in tasks if not task.done()]
    prefill.brake.allow()
    for task in admitted:
        assert (await task).tokens == await fleet.alone(job)


async def test_a_full_prefill_worker_is_named_as_the_cause(fleet):
    prefill, decode = await fleet.prefill(max_running=1, max_waiting=1), await fleet.decode()
    prefill.brake.allow(0)
    tasks = [asyncio.create_task(decode.ask(job_of(text(30)), prefill))]
    await prefill.brake.held()
    tasks += [asyncio.create_task(decode.ask(job_of(text(30)), prefill)) for _ in range(2)]
    # The refusal comes although the prefill worker is in the middle of a step.
    [refused], admitted = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    failure = refused.exception()
    assert failure.code() is StatusCode.RESOURCE_EXHAUSTED and prefill_at_fault(failure)
    prefill.brake.allow()
    assert [len((await task).tokens) for task in admitted] == [6, 6]


async def test_a_gateway_that_never_reads_loses_its_blocks_and_delays_nobody(fleet):
    decode = await fleet.decode(server=ServerSettings(unread_seconds=2))
    before = decode.status.generated_tokens
    beside = job_of(text(9, seed=1))
    expected = await fleet.alone(beside)
    endless = job_of(text(5), max_tokens=CONTEXT - 5, logprobs=20)
    async with narrow_channel(decode) as channel:
        request = decode_request(endless, decode.worker.fingerprint)
        stuck = worker_pb2_grpc.DecodeServiceStub(channel).Decode(request)
        await until(lambda: decode.status.generated_tokens > before)
        assert (await decode.ask(beside)).tokens == expected
        await decode.idle()
        await until(lambda: decode.metric("streams_total", code="ABORTED"))
        stuck.cancel()
    assert decode.status.generated_tokens - before < endless.max_tokens


async def test_a_decode_worker_that_never_reads_frees_the_prefill_worker(fleet):
    prefill = await fleet.prefill(server=ServerSettings(unread_seconds=0.3))
    request = worker_pb2.PrefillRequest(
        fingerprint=fingerprint_to_proto(prefill.worker.fingerprint),
        prompt=worker_pb2.Prompt(token_ids=text(1000)),
    )
    async with narrow_channel(prefill) as channel:
        stuck = worker_pb2_grpc.PrefillServiceStub(channel).Prefill(request)
        await until(lambda: prefill.metric("streams_total", code="ABORTED"))
        await prefill.idle()
        stuck.cancel()
