"""Real engines whose sliding windows free their old blocks: their memory and their tokens."""

import asyncio
import random
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np
import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from kvrelay.core.block_keys import group_key
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.job import AnswerStructure, Prompt, Token
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.capacity import Footprint, whole_layout
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import SequenceStatus
from kvrelay.engine.settings import EngineSettings
from kvrelay.rpc.worker_messages import fingerprint_to_proto, prompt_to_proto, step_from_proto
from kvrelay.v1.worker_pb2 import PrefillRequest
from kvrelay.v1.worker_pb2_grpc import PrefillServiceStub
from kvrelay.worker.settings import DiskSettings, HandoffSettings
from tests.engine.made_up_model import AGENT
from tests.support.drafts import feed_drafts, fix_costs
from tests.support.stack import stack
from tests.support.tiny_decoders import GEMMA3, GEMMA4, GLOBAL, LOCAL, build_decoder
from tests.support.tiny_models import CONTEXT, write_decoder
from tests.workers.fleet import Fleet, answer_of, failure_of, job_of, text, until

__all__ = ["stack"]

LONG = {"max_position_embeddings": 16_384, "sliding_window": 512}
SIX = [LOCAL] * 5 + [GLOBAL]
MODELS = {
    "gemma3": ("gemma3_text", GEMMA3 | LONG | {"num_hidden_layers": 6, "layer_types": SIX}),
    # Its full layer is twice as wide as the others, and its last two layers keep no KV. In
    # narrower heads than real ones, the scales of int8 would be much of a block.
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | LONG
        | {"head_dim": 64, "global_head_dim": 128}
        | {"num_hidden_layers": 8, "layer_types": [*SIX, LOCAL, GLOBAL]},
    ),
    "mistral": ("mistral", LONG | {"sliding_window": 4096, "num_hidden_layers": 2}),
}
PROMPT, ANSWER = 7900, 100


@pytest.fixture
async def fleet_of():
    async with AsyncExitStack() as stack:
        fleets = []
        yield lambda bundle: fleets.append(Fleet(lambda _: bundle, stack)) or fleets[-1]
        for fleet in fleets:
            await fleet.assert_nothing_leaked()


def load(bundle, **settings):
    return Engine.load(bundle, EngineSettings(threads=1, **settings))


def keeping_everything(bundle):
    return load(bundle, free_windows=False, prefix_cache=False, speculate=False)


def needed_bytes(config, length):
    """What attention reads at that length, with no rounding to blocks."""
    layers = [config.text.layers[index] for index in config.text.kv_layers]
    sizes = [it.heads.kv * (2 * it.heads.size + 8) for it in layers]  # bytes, and their scales
    return sum(
        min(it.window or length, length) * size for it, size in zip(layers, sizes, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
async def test_8000_tokens_take_little_more_than_their_windows_and_the_next_turn_hits(
    name, exported, tmp_path, fleet_of
):
    bundle = exported(write_decoder(build_decoder(*MODELS[name]), tmp_path))
    needed = needed_bytes(bundle.config, PROMPT + ANSWER)
    job, engine = job_of(text(PROMPT), ANSWER), load(bundle)
    allocator, answer, sizes = engine.cache.allocator, [], []
    with engine.hold(job) as sequence:
        sequence.status = SequenceStatus.GENERATING
        while (events := engine.step()) is not None:
            answer += [event.id for _, event in events if isinstance(event, Token)]
            sizes.append((allocator.in_use + allocator.cached) * engine.layout.block_bytes)
    touched = np.count_nonzero(engine.pool.data.any(axis=1)) * engine.layout.block_bytes
    assert max(sizes) <= 1.2 * needed and touched <= 1.2 * needed

    turn = job_of(job.prompt.followed_by((*answer, *text(200, seed=1))))
    expected = tuple(token.id for token in engine.generate(turn))
    assert engine.cache.cached_positions == 7936

    prefill, decode = await fleet_of(bundle).pair(kv_cache_bytes=int(1.2 * needed))
    first = await decode.ask(job, prefill)
    assert first.ids == tuple(answer) and first.started.kv_bytes <= 1.1 * needed
    second = await decode.ask(turn, prefill)
    assert second.ids == expected
    assert second.started.kv_bytes == (8200 - 7936) * whole_layout(bundle).position_bytes
    assert prefill.status.prompt_positions == PROMPT + 8200 - 7872


@pytest.fixture(params=["gemma3", "gemma4", "mistral", "lfm3"])
def bundle(request, bundle_of):
    """Windows of 40 or 70 positions, which a short prompt passes many times."""
    return bundle_of(request.param)


def test_freeing_changes_no_token_chunked_cached_or_speculated(bundle):
    jobs = [job_of(text(length), 150, structure=AGENT) for length in (400, 400, 430, 30)]
    plain = keeping_everything(bundle)
    answers = {job.prompt: list(plain.generate(job)) for job in jobs}
    engines = [load(bundle, chunk_size=chunk, speculate=False) for chunk in (13, 500)]
    for engine in *engines, feed_drafts(load(bundle), answers, right=0.9):
        assert engine.layout.windows
        engine.pool.data.fill(0xFF)  # NaN, which a read of a freed entry would spread
        for job in jobs:
            got = [(token.id, token.logprobs) for token in engine.generate(job)]
            assert got == [(token.id, token.logprobs) for token in answers[job.prompt]]
        assert engine.cache.cached_positions >= 2 * 384 and not engine.cache.allocator.in_use


async def test_handoffs_that_begin_alike_and_a_resumed_answer_give_the_same_tokens(
    bundle, fleet_of
):
    fleet = fleet_of(bundle)
    prefill, decode = await fleet.pair()
    jobs = [job_of(text(500) + text(own, seed=own), 80) for own in (0, 5, 12, 13, 300)]
    plain = keeping_everything(bundle)
    expected = [tuple(token.id for token in plain.generate(job)) for job in jobs]
    # If the longest came first, it could pass the shared part's end before any other asked for it.
    prefill.brake.allow(0)
    first = asyncio.ensure_future(decode.ask(jobs[0], prefill))
    await prefill.brake.held()
    prefill.brake.allow()
    answers = await asyncio.gather(first, *(decode.ask(job, prefill) for job in jobs[1:]))
    assert [answer.ids for answer in answers] == expected
    assert prefill.status.prompt_positions < 500 + 330 + 5 * BLOCK_SIZE

    resumed = replace(jobs[-1], generated=expected[-1][:70])
    assert (await (await fleet.decode()).ask(resumed, prefill)).ids == expected[-1][70:]


async def test_a_handoff_that_lacks_its_window_is_refused(bundle_of, fleet_of):
    fleet = fleet_of(bundle_of("gemma3"))
    prefill, decode = await fleet.pair()
    proxy = await fleet.proxy(prefill, lambda _, sent: [it for it in sent if it.chunk.group != 1])
    failure = await failure_of(decode.start(job_of(text(400), structure=AGENT), proxy))
    assert failure.code() is StatusCode.DATA_LOSS and "sliding-window KV" in failure.details()
    await decode.idle()
    assert decode.status.blocks_cached == 0


async def test_another_worker_takes_a_window_from_disk(bundle, fleet_of, tmp_path):
    fleet, job = fleet_of(bundle), job_of(text(900), structure=AGENT)
    first, second, third = [await fleet.decode(disk=DiskSettings(tmp_path)) for _ in range(3)]
    cold = await first.ask(job)
    with second.engine.hold(job) as sequence:
        keys = sequence.block_keys
    await until(lambda: second.worker.engine.disk.count(keys).result() == 14)

    warm = await second.ask(job)
    assert (warm.tokens, warm.started.cached_positions) == (cold.tokens, 896)

    last_group = third.engine.layout.attention[-1]
    path = third.worker.engine.disk.files._path(group_key(keys[-1], last_group))
    path.write_bytes(path.read_bytes()[:-4] + b"junk")
    damaged = await third.ask(job)
    assert damaged.tokens == cold.tokens and damaged.started.cached_positions < 896


async def test_a_prefill_that_is_preempted_sends_nothing_from_its_lost_blocks(bundle_of, fleet_of):
    prefill = await fleet_of(bundle_of("gemma3")).prefill()
    engine, read = prefill.engine, prefill.engine.pool.read

    def read_and_lose_the_blocks(*slots):
        data = read(*slots)
        engine.scheduler.remove(*engine.scheduler.running)
        engine.pool.data.fill(1)  # another request's KV
        return data

    engine.pool.read = read_and_lose_the_blocks
    request = PrefillRequest(
        fingerprint=fingerprint_to_proto(prefill.worker.fingerprint),
        prompt=prompt_to_proto(Prompt(text(BLOCK_SIZE))),
    )
    call = PrefillServiceStub(prefill.channel).Prefill(request)
    assert (await call.read()).HasField("header")
    assert (await failure_of(call)).code() is StatusCode.ABORTED


async def test_an_agent_that_waits_for_anothers_handoff_caches_no_unfinished_block(
    bundle_of, fleet_of
):
    """Its hit ends inside a block, and the other's handoff then takes it past that window."""
    fleet = fleet_of(bundle_of("gemma3"))
    prefill, decode = await fleet.pair()
    await decode.ask(job_of(text(200), 1, structure=AGENT), prefill)
    prefill.brake.allow(0)
    twins = [decode.start(job_of(text(900), 1, structure=AGENT), prefill) for _ in range(2)]
    await until(lambda: len(decode.engine.scheduler.running) == 2)
    prefill.brake.allow()
    await asyncio.gather(*map(answer_of, twins))

    job = job_of(text(260))
    assert (await decode.ask(job)).tokens == await fleet.alone(job)


async def test_a_handoff_takes_the_blocks_for_its_window_from_a_younger_request(bundle_of):
    """Both hit one window. The older moves on from it, which frees nothing in the full pool."""
    bundle = bundle_of("phi3")
    engine = load(bundle, kv_cache_bytes=8 * whole_layout(bundle).block_bytes)
    list(engine.generate(job_of(text(330), 1)))
    async with (
        AsyncEngine(engine) as front,
        front.reserve(job_of(text(340))) as younger,
        front.reserve(job_of(text(1500)), age=60) as older,
    ):
        front.expect_kv(older)
        await until(lambda: front.status().preemptions)
        assert older.block_tables and not younger.block_tables


OPTIONS = {"seed": 1, "temperature": 1, "ignore_eos": True}


@pytest.mark.slow
async def test_answers_that_outgrow_the_pool_are_preempted_and_resume_exactly(stack, bundle_of):
    await stack.start("gemma3", "executorch", prefill=1, contexts=0.3)
    prompts, plain = [text(70, seed) for seed in range(4)], keeping_everything(bundle_of("gemma3"))
    asked = (stack.client.generate(ids, max_tokens=500, **OPTIONS) for ids in prompts)
    for ids, answer in zip(prompts, await asyncio.gather(*asked), strict=True):
        assert answer.token_ids == tuple(token.id for token in plain.generate(job_of(ids, 500)))
    assert stack.decode[0].status.preemptions > 0


async def test_a_context_keeps_its_window_while_other_prompts_fill_the_pool(stack):
    await stack.start("gemma3", "executorch", prefill=1, handoff=HandoffSettings(), contexts=0.5)
    async with stack.client.context(text(400)) as context:
        for seed in range(2, 10):
            await stack.client.generate(text(600, seed), max_tokens=1)
        before = stack.computed
        await context.generate(text(9, seed=1), max_tokens=6, **OPTIONS)
        assert stack.computed - before == 409 - 384


@pytest.mark.parametrize("family", ["gemma3", "phi3", "lfm3"])
async def test_random_turns_on_unlike_workers_in_tight_pools_give_the_same_tokens(
    family, bundle_of, fleet_of, tmp_path
):
    """Phi-3 adds LongRoPE's switch to its window, and LFM3 a recurrent state."""
    rng, bundle = random.Random(family), bundle_of(family)
    fleet, plain, said = fleet_of(bundle), keeping_everything(bundle), [text(100)]

    def settings():
        chunk = rng.choice([23, 64, 100, 300])
        least = Footprint(bundle.config, EngineSettings(chunk_size=chunk).for_bundle(bundle)).size(
            CONTEXT, 0
        )
        pool = int(least * rng.choice([1, 1, 1.5]))
        return {"chunk_size": chunk, "kv_cache_bytes": pool, "disk": DiskSettings(tmp_path)}

    def turn():
        earlier = rng.choice(said)
        ids = earlier[: rng.choice([900, 900, rng.randint(0, len(earlier))])]
        ids += text(rng.choice([1, 30, 64, 400]), seed=rng.randrange(3))
        job = job_of(ids, rng.choice([1, 5, 90]), structure=rng.choice([AGENT, AnswerStructure()]))
        expected = list(plain.generate(job))
        said.append(ids + tuple(token.id for token in expected))
        if rng.random() < 0.5:  # a prediction that is mostly right, for drafts
            guesses = (token.id if rng.random() < 0.9 else 100 for token in expected)
            job = replace(job, prediction=tuple(guesses))
        scored = rng.randint(1, len(ids)) if rng.random() < 0.2 else None
        return [(replace(job, score_from=scored), expected)] * rng.choice([1, 1, 3])

    async def check(job, expected):
        got = []
        while len(got) < len(expected):
            try:
                async for event in rng.choice(decodes).start(job, rng.choice([prefill, ""])):
                    got += step_from_proto(event.step)
            except AioRpcError as error:
                assert error.code() is StatusCode.ABORTED
            if got:
                job = replace(job, generated=tuple(token.id for token in got), score_from=None)
        assert got == expected

    prefill = await fleet.prefill(**settings())
    decodes = [await fleet.decode(HandoffSettings(), **settings()) for _ in range(2)]
    for node in decodes:
        fix_costs(node.engine)
    for _ in range(4):
        await asyncio.gather(*(check(*each) for _ in range(4) for each in turn()))
    assert any(node.status.cached_positions for node in decodes)
    assert any(node.status.accepted_tokens for node in decodes)
