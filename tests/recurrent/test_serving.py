"""A recurrent model behind real workers: its cache, handoff, disk, contexts and faults."""

import asyncio
from dataclasses import replace

import pytest
from grpc import StatusCode

from kvrelay.client import Message
from kvrelay.core.cache_layout import KVDType
from kvrelay.core.errors import ComputeError, InvalidRequestError, PreemptedError
from kvrelay.core.job import Token
from kvrelay.engine.sequence import SequenceStatus
from kvrelay.kv.block_files import SUBFOLDER
from kvrelay.v1 import worker_pb2, worker_pb2_grpc
from kvrelay.worker.settings import DiskSettings, HandoffSettings
from tests.support.drafts import feed_drafts
from tests.workers.fleet import failure_of, job_of, text, until
from tests.workers.test_handoff_faults import edited, flip

OPTIONS = {"seed": 1, "ignore_eos": True, "logprobs": 1}
SENTENCE = "The river carried a small boat past the old mill. "
# For tight pools. In this model's int8 blocks, a state takes six.
TWO_BLOCKS = {"kv_dtype": KVDType.FLOAT16}


@pytest.fixture
async def fleet(stack):
    await stack.start(decode=0)
    return stack.fleet


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "split",
        pytest.param("colocated", marks=pytest.mark.slow),
        pytest.param("split, short turns local", marks=pytest.mark.slow),
    ],
)
async def test_ten_turns_that_drop_their_reasoning_compute_little_more_than_changed(stack, layout):
    local = HandoffSettings() if "local" in layout else None
    await stack.start(prefill=int("split" in layout), handoff=local, contexts=4)
    chat, held, hits = [Message("system", SENTENCE * 3)], (), []
    for turn in range(10):
        chat.append(Message("user", f"Question {turn}. " + SENTENCE * (turn % 4)))
        ids, before = tuple(await stack.client.tokenize(chat)), stack.computed
        answer = await stack.client.generate(chat, max_tokens=140, **OPTIONS)
        computed = stack.computed - before

        same = next((at for at, (a, b) in enumerate(zip(ids, held, strict=False)) if a != b), 0)
        assert turn == 0 or same < len(held) - len(answer.token_ids), "the thought was dropped"
        assert computed <= len(ids) - same + 128
        assert answer.token_ids == tuple(t.id for t in await stack.fleet.alone(job_of(ids, 140)))
        chat.append(Message("assistant", SENTENCE, reasoning=answer.reasoning))
        held = ids + answer.token_ids
        hits.append(len(ids) - computed)
    assert hits[-1] > 640


async def test_a_damaged_state_is_neither_decoded_nor_cached(fleet):
    prefill, decode = await fleet.pair()
    job = job_of(text(128))

    def in_the_state(change):
        def rewrite(_, events):
            assert {each.chunk.group for each in events[-3:-1]} == {decode.engine.layout.recurrent}
            return change(events)

        return rewrite

    for change in (
        lambda events: edited(events, -2, "data", flip),
        lambda events: events[:-2] + events[-1:],
        lambda events: [*events[:-3], events[-2], events[-3], events[-1]],
    ):
        proxy = await fleet.proxy(prefill, in_the_state(change))
        failure = await failure_of(decode.start(job, proxy))
        assert failure.code() is StatusCode.DATA_LOSS and "recurrent state" in failure.details()
    assert decode.status.blocks_cached == 0

    answer = await decode.ask(job, prefill)
    layout = decode.engine.layout
    state_bytes = layout.state_blocks * layout.block_bytes
    assert answer.started.kv_bytes == 128 * fleet.position_bytes + state_bytes
    assert answer.tokens == await fleet.alone(job)


@pytest.mark.slow
async def test_the_state_counts_in_admission_and_a_preempted_answer_resumes_exactly(stack):
    await stack.start(prefill=1, contexts=0.5, **TWO_BLOCKS)  # 16 blocks
    engine = stack.decode[0].engine
    assert engine.context == 14 * 64
    with pytest.raises(InvalidRequestError, match="no room in a context of 896"):
        engine.sequence(job_of(text(900)))

    prompts = [text(100, seed) for seed in range(4)]
    asked = (stack.client.generate(ids, max_tokens=500, **OPTIONS) for ids in prompts)
    for ids, answer in zip(prompts, await asyncio.gather(*asked), strict=True):
        assert answer.token_ids == tuple(t.id for t in await stack.fleet.alone(job_of(ids, 500)))
    assert stack.decode[0].status.preemptions > 0


async def test_a_lookup_counts_only_up_to_a_snapshot(fleet):
    decode = await fleet.decode()
    with decode.engine.hold(job_of(text(330))) as sequence:
        keys = sequence.block_keys
    await decode.ask(job_of(text(330)))
    stub = worker_pb2_grpc.WorkerServiceStub(decode.channel)
    for blocks, cached in (5, 320), (4, 0):
        found = await stub.LookupPrefix(worker_pb2.LookupPrefixRequest(block_keys=keys[:blocks]))
        assert found.cached_positions == cached


@pytest.mark.parametrize("damaged", [None, 0, -1])
async def test_another_worker_takes_a_snapshot_from_disk(fleet, tmp_path, monkeypatch, damaged):
    monkeypatch.setattr("kvrelay.engine.cache.disk._BATCH_BYTES", 1)
    first, second = [await fleet.decode(disk=DiskSettings(tmp_path)) for _ in range(2)]
    job = job_of(text(330))
    cold = await first.ask(job)
    blocks = 5 + first.engine.layout.state_blocks
    await until(lambda: first.metric("disk_writes_total", result="written") == blocks)
    if damaged is not None:  # a part of the snapshot, or the first block
        files = sorted((tmp_path / SUBFOLDER).glob("*.kv"), key=lambda f: f.stat().st_mtime_ns)
        files[damaged].write_bytes(files[damaged].read_bytes()[:-4] + b"junk")

    warm, again = await second.ask(job), await second.ask(job)

    assert warm.tokens == again.tokens == cold.tokens
    assert warm.started.cached_positions == (320 if damaged is None else 0)
    assert again.started.cached_positions == 320
    if damaged is None:
        assert second.metric("disk_reads_total", result="hit") == blocks
    else:
        await until(lambda: second.metric("disk_writes_total", result="written") == 1)


async def crowd_out(stack):
    for seed in range(2, 8):
        await stack.client.generate(text(600, seed), max_tokens=1)


@pytest.mark.parametrize("prefill", [pytest.param(0, marks=pytest.mark.slow), 1])
async def test_a_context_keeps_its_snapshot_while_other_prompts_fill_the_pool(stack, prefill):
    await stack.start(prefill=prefill, handoff=HandoffSettings(), contexts=1, **TWO_BLOCKS)
    document, question = text(400), text(9, seed=1)
    async with stack.client.context(document) as context:
        await crowd_out(stack)
        before = stack.computed
        answer = await context.generate(question, max_tokens=6, **OPTIONS)
        assert stack.computed - before == 409 - 384
        earlier = await context.generate(question, position=200, max_tokens=6, **OPTIONS)
    for got, ids in (answer, document), (earlier, document[:200]):
        assert got.token_ids == tuple(t.id for t in await stack.fleet.alone(job_of(ids + question)))


@pytest.mark.slow
async def test_a_split_context_grows_by_little_more_than_is_added(stack):
    await stack.start(prefill=1, handoff=HandoffSettings(), contexts=1, **TWO_BLOCKS)
    async with stack.client.context(text(438)) as context:
        for added in 5, 5, 5, 5:  # to the end of a block, and past it
            await crowd_out(stack)
            before = stack.computed
            await context.extend(text(added))
            assert stack.computed - before <= 64


@pytest.mark.slow
async def test_a_kept_answer_that_lost_its_reasoning_goes_on_from_its_question(stack):
    await stack.start(contexts=1, **TWO_BLOCKS)
    async with stack.client.context([Message("system", SENTENCE * 20)]) as context:
        words = {"regex": "[a-z ]{600}", "reasoning_budget": 5, "seed": 1}
        first = await context.generate("Go on.", keep=True, **words)
        await crowd_out(stack)
        second = await context.generate("And then?", max_tokens=1)
    assert second.stats.prompt_tokens > first.stats.prompt_tokens + 192
    assert second.stats.cached_tokens > first.stats.prompt_tokens - 128


async def test_accepted_drafts_leave_a_snapshot_that_the_next_turn_can_trust(fleet):
    job, engine = job_of(text(20), 200), fleet.engine()
    answer = list(fleet.engine(speculate=False).generate(job))
    longer = job_of(job.prompt.followed_by(tuple(token.id for token in answer)))
    expected = list(fleet.engine(speculate=False).generate(longer))
    feed_drafts(engine, {job.prompt: answer, longer.prompt: expected}, right=0.95)

    assert list(engine.generate(job)) == answer and engine.counters.accepted_tokens > 100
    assert list(engine.generate(longer)) == expected
    assert engine.cache.cached_positions == 192


async def test_a_fault_half_way_through_a_step_spoils_no_other_answer(fleet):
    engine, job = fleet.engine(speculate=False), job_of(text(20), 30)
    expected, forward = list(engine.generate(job)), engine.decoder.forward

    def failing(segments):
        rows = forward(segments)
        if any(77 in each.token_ids for each in segments if len(each.token_ids) > 1):
            raise RuntimeError("the test broke this request")
        return rows

    engine.decoder.forward = failing
    with engine.hold(job) as good, engine.hold(job_of((77, 77))) as bad:
        good.status = SequenceStatus.GENERATING
        events = [event for _ in range(5) for event in engine.step(isolate=True)]
        bad.status = SequenceStatus.GENERATING
        faults = dict(engine.step(isolate=True))
    assert (type(faults[good]), type(faults[bad])) == (PreemptedError, ComputeError)
    tokens = [event for _, event in events if isinstance(event, Token)]
    rest = engine.generate(replace(job, generated=tuple(token.id for token in tokens)))
    assert [*tokens, *rest] == expected
