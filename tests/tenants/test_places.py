"""However much one API key asks for, another gets its places, its blocks and its turns."""

import asyncio
import itertools
import threading
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.client import OverloadedError
from kvrelay.core import limits
from kvrelay.core.executor import FairExecutor
from kvrelay.core.fairness import has_bytes, has_room
from kvrelay.engine.settings import EngineSettings
from kvrelay.gateway.admission import Admission, TooManyRequestsError
from kvrelay.rpc.calls import caller_scope
from tests.engine.test_scheduler import run_step, scheduler_of, submit
from tests.workers.fleet import text, until

A, B, C = "key-a", "key-b", "key-c"
ENDLESS = {"max_tokens": 1500, "ignore_eos": True}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([A, B, C]), max_size=100), st.integers(1, 16))
def test_a_key_below_its_equal_share_always_has_a_place(arrivals, limit):
    held = Counter()
    for key in arrivals:
        if has_room(held, key, limit):
            held[key] += 1
        else:
            assert held[key] >= limit / 3 and held.total() >= limit
    assert held.total() <= limit + -(-limit // 2) + -(-limit // 3)


def test_memory_has_a_spare_eighth_for_the_other_keys():
    held = Counter({A: 800})
    assert [has_bytes(held, A, 1, 800), has_bytes(held, B, 100, 800)] == [False, True]
    assert not has_bytes(held, B, 101, 800)


def test_a_keys_job_waits_for_one_of_anothers_however_small_and_new_those_are():
    lanes, gate, order = FairExecutor("test", 1), threading.Event(), []
    jobs = [lanes.submit(0, gate.wait, A)]
    for key, size in [(A, 1)] * 5 + [(B, 1000)] + [(A, 1)] * 5:
        jobs.append(lanes.submit(size, lambda key=key: order.append(key), key))
    gate.set()
    for job in jobs:
        job.result(60)
    assert order.index(B) <= 1


async def stop(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.slow
@pytest.mark.parametrize("prefill", [0, 1])
async def test_beside_200_connections_of_one_key_another_is_served(stack, tenants, prefill):
    await tenants(prefill=prefill)

    def post(key, seed, **options):
        body = {"prompt": text(20, seed), **options}
        return stack.http.post("/v1/completions", json=body, headers={"x-api-key": key})

    stack.http._transport._pool._max_connections = 300
    crowd = [asyncio.create_task(post("a", seed, **ENDLESS)) for seed in range(200)]
    await until(lambda: sum(task.done() for task in crowd) >= 200 - 128)
    assert {task.result().status_code for task in crowd if task.done()} == {429}

    replies = await asyncio.gather(*(post(key, 0, max_tokens=4) for key in "bbbbbccccc"))

    assert [reply.status_code for reply in replies] == [200] * 10
    await stop(crowd)


async def test_a_key_that_fills_the_kv_pool_gives_up_its_surplus(stack, tenants):
    size = 12 * stack.bundle_of("llama", "eager").config.text.cache.block_bytes
    a, b, _ = await tenants(kv_cache_bytes=size)
    (decode,) = stack.decode
    options = {"max_tokens": 120, "ignore_eos": True}
    decode.brake.allow(0)
    crowd = [asyncio.create_task(a.generate(text(130, n), **options)) for n in range(10)]
    await until(lambda: stack.bench.metric("active_requests") == 10)
    decode.brake.allow()
    await until(lambda: decode.status.waiting == 6)

    await b.generate(text(260), max_tokens=2)

    assert not any(task.done() for task in crowd)
    assert decode.status.preemptions > 0
    assert [len(answer.token_ids) for answer in await asyncio.gather(*crowd)] == [120] * 10


@pytest.mark.parametrize("length", [20, 700])
def test_a_crowd_gets_a_small_part_of_each_step_of_another_key(length):
    scheduler = scheduler_of(2000, EngineSettings(prefix_cache=False))
    for arrival in range(128):
        submit(scheduler, length, arrival, max_tokens=100, caller=A)
    for _ in range(30):
        run_step(scheduler)
    theirs, steps = submit(scheduler, 400, 200, max_tokens=20, caller=B), []

    while theirs.generated < 20:
        plan, _ = run_step(scheduler)
        steps.append(sum(count for sequence, count in plan.work if sequence.caller == A))

    assert len(steps) <= 5 + 19  # alone, its prompt would take four steps
    assert min(steps) > 0 and max(steps[:5]) <= 8 + 32 and max(steps[5:]) <= 2 + 8


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(1, 300), st.integers(1, 80), st.sampled_from([A, A, B, C])),
        min_size=1,
        max_size=14,
    )
)
def test_keys_that_fight_over_a_tight_pool_all_finish(requests):
    # Each look at the clock is a second, so that overtaking often runs out of time.
    scheduler = scheduler_of(6, EngineSettings(), clock=itertools.count().__next__)

    def send(arrival, generated=0):
        length, max_tokens, key = requests[arrival]
        submit(scheduler, length, arrival, arrival, max_tokens, (7,) * generated, caller=key)

    done = set()
    for step in range(5000):
        if step < len(requests):
            send(step)
        plan, finished = run_step(scheduler)
        for victim in plan.preempted:
            send(victim.arrival, victim.generated)
        if len(done := done | {sequence.arrival for sequence in finished}) == len(requests):
            break
    assert (len(done), scheduler.cache.allocator.in_use) == (len(requests), 0)


def test_a_prompt_that_needs_the_whole_pool_does_not_hold_up_small_ones_of_other_keys():
    scheduler = scheduler_of(32, EngineSettings())
    stream = submit(scheduler, 150, 0, max_tokens=1000, caller=B)
    whole = submit(scheduler, 31 * 64, 1, token=2, caller=A)
    small = [submit(scheduler, 10, 2, token=3, caller=key) for key in (B, C)]
    assert scheduler.running == [stream, *small] and scheduler.waiting == [whole]
    assert not run_step(scheduler)[0].preempted


def test_a_crowd_counts_its_requests_that_wait_for_blocks():
    scheduler = scheduler_of(70, EngineSettings(prefix_cache=False))
    for arrival in range(60):
        submit(scheduler, 2000, arrival, caller=A)
    submit(scheduler, 1, 60, max_tokens=5, caller=B)
    assert sum(count for _, count in run_step(scheduler)[0].work) == 1 + 8


async def test_a_context_grows_at_the_limit_beside_another_keys_extra_lease(tenants, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONTEXTS", 1)
    a, b, _ = await tenants()
    async with a.context(text(70)) as ours, b.context(text(70)):
        assert await ours.extend(text(2)) == 72


async def test_two_keys_cannot_keep_a_third_from_its_share_of_leased_bytes(tenants, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LEASED_BYTES", 6 * 150)
    counts = Counter()
    for key, client in zip("abc", await tenants(), strict=True):
        with suppress(OverloadedError):
            while True:
                await client.context(text(70)).__aenter__()
                counts[key] += 1
    assert counts == {"a": 6, "b": 3, "c": 2}


async def test_a_key_that_is_refused_a_place_ends_no_upload_of_another(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CROWDED_UPLOAD_SECONDS", 0)
    admission = Admission(2, 1000)
    async with AsyncExitStack() as held:
        with caller_scope(None, "b"):
            await held.enter_async_context(admission.upload())
        with caller_scope(None, "a"), admission.place(0), pytest.raises(TooManyRequestsError):
            held.enter_context(admission.place(0))
