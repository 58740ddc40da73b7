"""Every family's row: transformers' logits on each backend, and the same tokens by any route."""

import asyncio

import pytest

from kvrelay.core.job import Job, Prompt
from kvrelay.core.sampling import Sampling
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from tests.families.variants import IDS, MOST_KL, text_kl
from tests.support.cluster import PATIENT, Cluster, Service
from tests.support.drafts import feed_drafts
from tests.support.tiny_decoders import DECODERS

# They end inside a block, and the longest passes every window and original context.
PROMPTS = [IDS[:7], IDS[:100], IDS[50:190], IDS]
TOKENS, LONG = 40, 700


def job(ids, max_tokens=TOKENS):
    return Job(Prompt(ids), Sampling(seed=5), max_tokens, logprobs=1)


async def together(engine, rounds):
    async def answer(ids):
        async with front.reserve(job(ids)) as sequence:
            return [token async for token in front.generate(sequence)]

    async with AsyncEngine(engine) as front:
        answers = [await asyncio.gather(*map(answer, PROMPTS)) for _ in range(rounds)]
        return answers, front.status().cached_positions


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_a_family_keeps_every_guarantee(model_of, bundle_of, tmp_path, family):
    for backend, most in MOST_KL.items():
        assert text_kl(bundle_of(family, backend), model_of(family)) < most, backend

    hold_to_the_same_tokens(bundle_of(family), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_int4_keeps_every_guarantee(int4_of, tmp_path, family):
    hold_to_the_same_tokens(int4_of(family), tmp_path)


def hold_to_the_same_tokens(bundle, tmp_path):
    engine = Engine.load(bundle, EngineSettings(chunk_size=13, prefix_cache=False, speculate=False))
    alone = [list(engine.generate(job(ids))) for ids in PROMPTS]
    long = tuple(token.id for token in engine.generate(job(IDS[:150], LONG)))
    assert len(set(long)) > 100

    (batched, cached), hits = asyncio.run(together(Engine.load(bundle), rounds=2))
    assert (batched, cached) == (alone, alone)
    assert hits > 0

    drafting = feed_drafts(
        Engine.load(bundle), dict(zip(map(Prompt, PROMPTS), alone, strict=True)), 0.7
    )
    assert asyncio.run(together(drafting, rounds=1))[0] == [alone]
    assert 0 < drafting.counters.accepted_tokens < drafting.counters.drafted_tokens

    options = {"seed": 5, "temperature": 1, "ignore_eos": True}
    with Cluster(bundle.path, tmp_path).start(decode=2, gateway_flags=PATIENT) as cluster:
        split = cluster.client.generate(IDS[50:190], max_tokens=TOKENS, **options)
        moved, _ = cluster.interrupt(Service.kill, IDS[:150], max_tokens=LONG, **options)
    assert (split.token_ids, split.stats.kv_bytes > 0) == (tuple(t.id for t in alone[2]), True)
    assert (moved.token_ids, moved.stats.migrations) == (long, 1)
