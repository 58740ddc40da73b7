"""Every family's row: transformers' logits on each backend, and the same tokens by any route."""

import asyncio

import pytest

from kvrelay.client import Image
from kvrelay.core.job import Job, Prompt
from kvrelay.core.sampling import Sampling
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.prompt.prompter import Prompter
from tests.families.variants import IDS, LONG_CHAT, LONG_IDS, MOST_KL, chat_kl, text_kl
from tests.support.cluster import PATIENT, Cluster, Service
from tests.support.drafts import feed_drafts
from tests.support.reference import noise_image, question
from tests.support.tiny_decoders import DECODERS, TOWERS

# They end inside a block, and the longest passes every window and original context.
TEXTS = [Prompt(ids) for ids in (IDS[:7], IDS[:100], IDS[50:190], IDS)]
TOKENS, LONG = 40, 700
QUESTION, PICTURES = "Compare them", [noise_image(3, (150, 50)), noise_image(4, (30, 120))]


def job(prompt, max_tokens=TOKENS):
    return Job(prompt, Sampling(seed=5), max_tokens, logprobs=1)


async def together(engine, prompts, rounds):
    async def answer(prompt):
        async with front.reserve(job(prompt)) as sequence:
            return [token async for token in front.generate(sequence)]

    async with AsyncEngine(engine) as front:
        answers = [await asyncio.gather(*map(answer, prompts)) for _ in range(rounds)]
        return answers, front.status().cached_positions


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_a_family_keeps_every_guarantee(model_of, bundle_of, tmp_path, family):
    for backend, most in MOST_KL.items():
        bundle, model = bundle_of(family, backend), model_of(family)
        assert text_kl(bundle, model) < most, backend
        assert text_kl(bundle, model, LONG_IDS) < most, backend
        if family in TOWERS:
            assert len(Prompter.from_bundle(bundle).prompt(LONG_CHAT)) >= 2000
            assert chat_kl(bundle, model, LONG_CHAT) < most, backend

    hold_to_the_same_tokens(bundle_of(family), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5"])
def test_int4_keeps_every_guarantee(int4_of, tmp_path, family):
    hold_to_the_same_tokens(int4_of(family), tmp_path)


def hold_to_the_same_tokens(bundle, tmp_path):
    prompts, long_prompt, sent = TEXTS, Prompt(IDS[:150]), {"prompt": IDS[:150]}
    if bundle.config.vision:
        long_prompt = Prompter.from_bundle(bundle).prompt(question(QUESTION, *PICTURES))
        images = [Image(each.data, detail="high") for each in PICTURES]
        prompts, sent = [*TEXTS, long_prompt], {"prompt": QUESTION, "images": images}

    def plain(chunk_size):
        settings = EngineSettings(chunk_size=chunk_size, prefix_cache=False, speculate=False)
        return Engine.load(bundle, settings)

    engine = plain(chunk_size=13)
    alone = [list(engine.generate(job(prompt))) for prompt in prompts]
    long = tuple(token.id for token in engine.generate(job(long_prompt, LONG)))
    assert len(set(long)) > 100
    for engine in map(plain, (1, 64, 500)):
        assert [list(engine.generate(job(prompt))) for prompt in prompts] == alone

    (batched, cached), hits = asyncio.run(together(Engine.load(bundle), prompts, rounds=2))
    assert (batched, cached) == (alone, alone)
    assert hits > 0

    drafting = feed_drafts(Engine.load(bundle), dict(zip(prompts, alone, strict=True)), 0.7)
    assert asyncio.run(together(drafting, prompts, rounds=2))[0] == [alone, alone]
    assert 0 < drafting.counters.accepted_tokens < drafting.counters.drafted_tokens

    options = {"seed": 5, "temperature": 1, "ignore_eos": True}
    with Cluster(bundle.path, tmp_path).start(decode=2, gateway_flags=PATIENT) as cluster:
        split = cluster.client.generate(IDS[50:190], max_tokens=TOKENS, **options)
        moved, _ = cluster.interrupt(Service.kill, **sent, max_tokens=LONG, **options)
    assert (split.token_ids, split.stats.kv_bytes > 0) == (tuple(t.id for t in alone[2]), True)
    assert (moved.token_ids, moved.stats.migrations) == (long, 1)
