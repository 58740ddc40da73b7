"""The gateway goes by the context that its workers serve."""

import asyncio

import httpx
import pytest

from kvrelay.core.errors import InvalidRequestError, UnavailableError
from kvrelay.core.version import VERSION
from kvrelay.v1 import inference_pb2 as pb
from tests.support.scripted_worker import Cue
from tests.support.tiny_models import CONTEXT

PROMPT = tuple(range(10, 50))


async def start(bench, decode, prefill=(), **options):
    """A context of 0 is a released worker, which reports none."""
    for role, contexts in ("decode", decode), ("prefill", prefill):
        for context in contexts:
            (await bench.add_worker(role)).info.context_length = context
    await bench.start(decode=0, **options)


async def set_states(bench, *states):
    for worker, state in zip(bench.decode, states, strict=True):
        worker.info.state = f"WORKER_STATE_{state.upper()}"
    await bench.gateway.fleet.poll()


async def test_the_least_context_is_reported_budgeted_and_enforced(bench):
    await start(bench, [64, CONTEXT, 128], plan={"http_port": 0})

    info = await bench.client.model_info()
    assert (info.context_length, info.bundle_context_length) == (64, CONTEXT)
    assert sorted(w.context_length for w in await bench.client.status()) == [64, 128, CONTEXT]
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        models = await http.get(f"http://127.0.0.1:{bench.http_port}/v1/models")
    assert models.json()["data"][0]["max_model_len"] == 64

    await set_states(bench, "down", "ready", "ready")  # which must not change an answer
    assert (await bench.ask(None, PROMPT))[0] == bench.expected(24)
    with pytest.raises(InvalidRequestError, match=f"context of 64 that is served.* {CONTEXT}"):
        await bench.ask(1, (10,) * 64)


@pytest.mark.parametrize(("version", "named"), [("", "0.1"), ("0.3.0", "'0.3.0'")])
async def test_a_worker_of_another_release_is_left_out_and_status_says_why(bench, version, named):
    await start(bench, [64, 128])
    bench.decode[0].version = version

    other, ours = sorted(await bench.client.status(), key=lambda worker: worker.state)
    await bench.ask(None, PROMPT)

    assert (other.state, ours.state, bench.gateway.context) == ("down", "ready", 128)
    assert f"runs kvrelay {named}, and this gateway {VERSION}" in other.reason
    assert [len(worker.requests) for worker in bench.decode] == [0, 1]


async def test_a_worker_of_another_model_does_not_bound_the_context(bench, bundle_of):
    await start(bench, [64, 128])
    bench.decode[0].fingerprint = bundle_of("mllama", "eager").fingerprint
    await bench.gateway.fleet.poll()
    assert bench.gateway.context == 128


async def test_a_prompt_too_long_for_the_prefill_worker_is_left_to_the_decode_worker(bench):
    await start(bench, [128], prefill=[40])
    for prompt in PROMPT[:39], PROMPT:
        await bench.ask(1, prompt)
    addresses = [request.prefill_address for request in bench.decode[0].requests]
    assert addresses == [bench.prefill[0].address, ""]


async def test_a_request_that_waited_for_a_worker_gets_that_workers_context(bench):
    await start(bench, [128])
    await set_states(bench, "down")
    asking = asyncio.create_task(bench.ask(None, PROMPT))
    await bench.until(lambda: bench.metric("active_requests"))

    bench.decode[0].info.context_length = 64
    await set_states(bench, "ready")

    tokens, summary = await asking
    assert (tokens, summary.finish_reason) == (bench.expected(24), "length")


async def move_to_a_shorter_context(bench, **settings):
    """Begin an answer of 88 tokens, and lose it to a worker that has room for 24 of them."""
    await start(bench, [128, 128], **settings)
    await set_states(bench, "ready", "down")
    first, second = bench.decode
    first.cues.append(Cue(asyncio.Event(), 5))
    second.cues.append(Cue(resume := asyncio.Event(), 1))
    asking = asyncio.create_task(bench.ask(None, PROMPT))
    await bench.until(lambda: bench.metric("generated_tokens_total") == 5)
    second.info.context_length = 64
    await set_states(bench, "ready", "ready")
    await set_states(bench, "down", "ready")
    await bench.until(lambda: second.requests)
    return asking, resume


async def test_an_answer_that_outgrows_its_new_worker_goes_on_elsewhere(bench):
    asking, resume = await move_to_a_shorter_context(bench)
    bench.decode[0].info.state = pb.WORKER_STATE_READY
    resume.set()

    tokens, summary = await asking

    assert (tokens, summary.stats.migrations) == (bench.expected(88), 2)
    assert [len(request.generated) for request in bench.decode[0].requests] == [0, 24]
    assert bench.metric("migrations_total", stage="decode", cause="context") == 1


async def test_with_no_worker_long_enough_it_fails_rather_than_pass_for_whole(bench):
    asking, resume = await move_to_a_shorter_context(bench, failover_wait=0.1)
    resume.set()
    with pytest.raises(UnavailableError, match="context of over 64 positions"):
        await asking
