import asyncio
from collections import deque
from dataclasses import replace

import pytest

from kvrelay.core.errors import (
    ComputeError,
    DamagedKVError,
    InvalidRequestError,
    MismatchError,
    OverloadedError,
    PreemptedError,
    UnavailableError,
)
from kvrelay.gateway import failover
from kvrelay.output.events import Summary
from kvrelay.rpc.errors import DeadlineError, DrainingError, PrefillFailedError
from kvrelay.rpc.transport import PING_TIMEOUT_MS
from kvrelay.v1 import inference_pb2 as pb
from tests.support.scripted_worker import Cue

CRASH = UnavailableError("gone")


@pytest.mark.parametrize("tokens", [None, 0, 1, 9])
@pytest.mark.parametrize("action", [CRASH, "end"], ids=["error", "silent end"])
async def test_a_lost_call_goes_on_elsewhere_with_its_tokens(bench, action, tokens):
    await bench.start(decode=2, failover_wait=0)  # no wait for a restart: see test_poison.py
    cue = Cue(action, tokens)
    bench.decode[0].cues = bench.decode[1].cues
    bench.decode[0].cues.append(cue)

    answer, summary = await bench.ask()

    assert answer == bench.expected()
    assert (summary.stats.migrations, summary.usage.generated_tokens) == (1, 10)
    survivor = next(w for w in bench.decode if w.name == summary.stats.decode_worker)
    assert [len(worker.requests) for worker in bench.decode] == [1, 1]
    assert list(survivor.requests[0].generated) == bench.expected(tokens or 0)
    assert {worker.request_ids[0] for worker in bench.decode} == {summary.request_id}


async def test_a_stop_string_spans_a_failover(bench):
    await bench.start()
    bench.decode[0].says = bench.prompter.tokenizer.encode("one two three")
    bench.decode[0].cues.extend(Cue(PreemptedError("full"), 1) for _ in bench.decode[0].says)

    answer = await bench.client.generate("Count", stop="wo th")

    assert (answer.text, answer.finish_reason) == ("one t", "stop")
    assert len(bench.decode[0].requests) > 2


@pytest.mark.slow
async def test_a_silent_worker_loses_its_streams(bench):
    await bench.start(decode=2, worker_timeout=2, max_retries=10)
    bench.decode[0].cues = bench.decode[1].cues
    bench.decode[0].cues.append(Cue(asyncio.Event(), 3))
    asking = asyncio.create_task(bench.ask())
    await bench.until(lambda: any(worker.requests for worker in bench.decode))
    frozen = next(worker for worker in bench.decode if worker.requests)
    frozen.awake.clear()

    answer, summary = await asking

    assert answer == bench.expected()
    assert summary.stats.decode_worker != frozen.name
    assert any("did not answer" in row.reason for row in bench.rows())


async def test_a_worker_that_reports_itself_broken_loses_its_streams(bench):
    await bench.start(prefill=1, failover_wait=0.2)
    bench.decode[0].cues.append(Cue(asyncio.Event()))
    asking = asyncio.create_task(bench.ask())
    await bench.until(lambda: bench.decode[0].requests)
    bench.prefill[0].info.state = pb.WORKER_STATE_DOWN

    assert (await asking)[0] == bench.expected()
    sources = [request.prefill_address for request in bench.decode[0].requests]
    assert sources == [bench.prefill[0].address, ""]


async def test_a_failed_prefill_worker_is_replaced_and_the_decode_worker_is_not_blamed(bench):
    await bench.start(prefill=2, poll_interval=600)
    bench.decode[0].cues.extend([Cue(PrefillFailedError(CRASH))] * 2)

    assert (await bench.ask())[0] == bench.expected()

    *relayed, local = [request.prefill_address for request in bench.decode[0].requests]
    assert (sorted(relayed), local) == (sorted(w.address for w in bench.prefill), "")


async def test_damaged_kv_is_retried_and_then_named(bench):
    await bench.start(prefill=1)
    damage = Cue(PrefillFailedError(DamagedKVError("a chunk fails its checksum")))
    bench.decode[0].cues.extend([damage] * 2)
    assert (await bench.ask())[0] == bench.expected()

    bench.decode[0].cues.extend([damage] * 3)
    with pytest.raises(DamagedKVError, match="checksum"):
        await bench.ask()


async def test_a_poisonous_request_reaches_few_workers_and_only_once(bench):
    await bench.start(decode=5)
    for worker in bench.decode:
        worker.cues.append(Cue(CRASH))

    with pytest.raises(UnavailableError, match="gave up after attempt 3"):
        await bench.ask(prompt="poison")
    with pytest.raises(UnavailableError, match="refused for another"):
        await bench.ask(prompt="poison")

    assert sum(len(worker.requests) for worker in bench.decode) == 3
    for worker in bench.decode:
        worker.cues.clear()
    assert (await bench.ask())[0] == bench.expected()


async def crash_twice(bench, role):
    """Begin a request, and take down for good each of the first two workers that get it."""
    cues = deque(Cue(asyncio.Event()) for _ in range(2))
    for worker in bench.decode:
        worker.cues = cues
    asking = asyncio.create_task(bench.ask())
    crashed = []

    def holders():
        pool = getattr(bench.gateway.fleet, role)
        used = {worker.address for worker in pool.workers if worker.attempts}
        return [w for w in getattr(bench, role) if w.address in used and w not in crashed]

    for left in 1, 0:
        await bench.until(lambda left=left: len(cues) == left)
        crashed += holders()
        crashed[-1].info.state = pb.WORKER_STATE_DOWN
    await bench.until(lambda: not any(worker.open_calls for worker in bench.decode))
    return asking, crashed


@pytest.mark.parametrize(("role", "sizes"), [("decode", (0, 3)), ("prefill", (2, 1))])
async def test_a_request_that_two_workers_died_on_spares_the_last(bench, monkeypatch, role, sizes):
    monkeypatch.setattr(failover, "_SUSPECT_WAIT_SECONDS", 0.2)
    await bench.start(*sizes)
    asking, _ = await crash_twice(bench, role)

    with pytest.raises(UnavailableError, match="not risked on the last"):
        await asking
    with pytest.raises(UnavailableError, match="refused for another"):
        await bench.ask()

    assert sum(len(worker.requests) for worker in bench.decode) == 2
    assert (await bench.ask(prompt="Another"))[0] == bench.expected()


@pytest.mark.parametrize(
    ("role", "sizes"), [("decode", (0, 3)), ("decode", (0, 2)), ("prefill", (2, 1))]
)
async def test_a_request_that_was_unlucky_twice_goes_on_after_a_restart(bench, role, sizes):
    # Of two workers, the second gets it only once the wait for the first has run out.
    await bench.start(*sizes, failover_wait=1 if sizes == (0, 2) else 120)
    asking, crashed = await crash_twice(bench, role)

    crashed[0].info.state = pb.WORKER_STATE_READY

    answer, summary = await asking
    assert (answer, summary.stats.migrations) == (bench.expected(), 2)
    assert (await bench.ask())[0] == bench.expected()


async def test_a_suspect_that_its_client_gave_up_on_is_refused(bench):
    await bench.start(decode=3)
    asking, _ = await crash_twice(bench, "decode")

    asking.cancel()
    await bench.until_idle()

    with pytest.raises(UnavailableError, match="refused for another"):
        await bench.ask()


async def test_progress_renews_the_retries_but_not_for_ever(bench):
    await bench.start()
    bench.decode[0].cues.extend([Cue(CRASH, 1)] * 8)
    answer, summary = await bench.ask()
    assert (answer, summary.stats.migrations) == (bench.expected(), 8)

    bench.decode[0].cues.extend([Cue(CRASH, 1)] * 9)
    with pytest.raises(UnavailableError, match="gave up"):
        await bench.ask()


async def test_preemption_keeps_the_age_and_spends_no_retry(bench):
    await bench.start(max_retries=0)
    bench.decode[0].cues.extend([Cue(PreemptedError("full"), 1)] * 5)

    answer, summary = await bench.ask()

    assert (answer, summary.stats.migrations) == (bench.expected(), 0)
    ages = [request.age_seconds for request in bench.decode[0].requests]
    assert len(ages) == 6 and ages == sorted(set(ages))
    assert bench.metric("preemptions_total") == 5


async def test_a_drain_of_either_role_spends_no_retry(bench):
    await bench.start(prefill=1, max_retries=0)
    drain = DrainingError("shutting down")
    bench.decode[0].cues.extend([Cue(PrefillFailedError(drain)), Cue(drain), Cue(drain, 4)])

    assert (await bench.ask())[0] == bench.expected()
    assert bench.metric("migrations_total", stage="decode", cause="drain") == 1


@pytest.mark.parametrize(
    "error",
    [InvalidRequestError("image 1"), PrefillFailedError(InvalidRequestError("image 1"))],
    ids=["decode", "prefill"],
)
async def test_invalid_input_is_not_retried_and_marks_nobody_down(bench, error):
    await bench.start(prefill=1, poll_interval=600)
    bench.decode[0].cues.append(Cue(error))

    with pytest.raises(InvalidRequestError, match="image 1"):
        await bench.ask()

    assert len(bench.decode[0].requests) == 1
    assert {row.state for row in bench.rows()} == {pb.WORKER_STATE_READY}
    assert bench.metric("requests_total", outcome="invalid_argument") == 1


async def test_a_failure_in_mid_answer_is_never_a_summary(bench):
    await bench.start()
    bench.decode[0].cues.append(Cue(ComputeError("not a number"), 2))
    events = []

    with pytest.raises(ComputeError):
        async with bench.gateway.generate(bench.request()) as answer:
            async for event in answer:
                events.append(event)

    assert len(events) == 2 and not any(isinstance(event, Summary) for event in events)


async def test_a_stream_waits_for_a_worker_to_come_back(bench):
    await bench.start(failover_wait=120)
    worker = bench.decode[0]
    worker.cues.append(Cue(asyncio.Event(), 3))
    asking = asyncio.create_task(bench.ask())
    await bench.until(lambda: worker.requests)
    worker.info.state = pb.WORKER_STATE_DOWN
    await bench.until(lambda: not worker.open_calls)
    worker.info.state = pb.WORKER_STATE_READY

    assert (await asking)[0] == bench.expected()


async def test_with_no_worker_the_error_names_no_address(bench):
    await bench.start(failover_wait=0.1)
    await bench.decode[0].server.__aexit__()

    with pytest.raises(UnavailableError, match="no decode worker is ready") as caught:
        await bench.ask()

    assert "127.0.0.1" not in str(caught.value)
    await bench.until(lambda: "unreachable" in bench.rows()[0].reason)
    assert not bench.gateway.ready


async def test_a_worker_with_another_model_is_left_out_with_the_reason(bench):
    await bench.start(prefill=1)
    other = replace(bench.bundle.fingerprint, weights="other")
    bench.prefill[0].fingerprint = other
    await bench.until(lambda: bench.rows()[0].reason)
    row = (await bench.client.status())[0]
    assert row.state == "down" and "differs in weights" in row.reason
    await bench.ask()
    assert not bench.decode[0].requests[0].prefill_address

    bench.decode[0].fingerprint = other
    await bench.until(lambda: not bench.gateway.ready)
    with pytest.raises(MismatchError, match="differs in weights"):
        await bench.ask()


async def test_an_overloaded_worker_is_passed_over_until_all_are(bench):
    await bench.start(decode=2, max_retries=0)
    cues = bench.decode[0].cues = bench.decode[1].cues
    cues.append(Cue(OverloadedError("full")))
    assert (await bench.ask())[0] == bench.expected()

    cues.extend([Cue(OverloadedError("full"))] * 2)
    with pytest.raises(OverloadedError):
        await bench.ask()


async def test_an_overload_of_prefill_does_not_spill_onto_decode(bench):
    await bench.start(prefill=1)
    bench.decode[0].cues.append(Cue(PrefillFailedError(OverloadedError("full"))))

    with pytest.raises(OverloadedError):
        await bench.ask()
    assert len(bench.decode[0].requests) == 1


async def test_an_answer_that_has_begun_outwaits_an_overload(bench):
    await bench.start(max_retries=0)
    bench.decode[0].cues.extend([Cue(PreemptedError("full"), 3), *[Cue(OverloadedError(""))] * 3])

    assert (await bench.ask())[0] == bench.expected()


async def test_the_deadline_reaches_the_worker_and_is_not_retried(bench):
    await bench.start(poll_interval=600)
    await bench.client.generate("Hello", max_tokens=1, timeout=500)
    assert 300 < bench.decode[0].timeouts[0] < 510

    bench.decode[0].cues.extend([Cue(asyncio.Event())] * 2)
    with pytest.raises(DeadlineError):
        await bench.ask(timeout=0.3)
    assert len(bench.decode[0].requests) <= 2 and bench.gateway.ready


@pytest.mark.parametrize("tokens", [None, 2])
async def test_cancelling_stops_the_worker(bench, tokens):
    await bench.start()
    bench.decode[0].cues.append(Cue(asyncio.Event(), tokens))
    asking = asyncio.create_task(bench.client.generate("Hello"))
    await bench.until(lambda: bench.decode[0].open_calls)

    asking.cancel()

    await bench.until_idle()
    assert len(bench.decode[0].requests) == 1
    assert bench.metric("requests_total", outcome="cancelled") == 1


@pytest.mark.slow
async def test_a_long_quiet_prefill_outlives_the_keepalive_pings(bench):
    await bench.start(worker_timeout=5)
    go = asyncio.Event()
    bench.decode[0].cues.append(Cue(go))
    asyncio.get_running_loop().call_later(2 * PING_TIMEOUT_MS / 1000, go.set)

    answer = await bench.client.generate("Hello", max_tokens=3)

    assert (len(answer.token_ids), answer.stats.migrations) == (3, 0)
