"""Every family gives the same tokens by any route in either KV type, all in the test's own process.

tests/cluster/test_families.py repeats the split and the failover with real processes.
"""

import asyncio
from contextlib import AsyncExitStack
from functools import cache
from itertools import product

import pytest

from kvrelay.core.cache_layout import KVDType
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.engine import Engine
from tests.families.baseline import Baseline, job, plain_engine
from tests.support.drafts import feed_drafts
from tests.support.lowering import ONLY_IN_SLOW_TESTS, SLOW_TO_LOWER
from tests.support.stack import Stack
from tests.support.tiny_decoders import DECODERS, ROUTED
from tests.support.tiny_models import FAMILIES
from tests.workers.fleet import until

LONG_TOKENS, STEPS_BEFORE_THE_FAULT = 400, 30
# One for each kind of cache that needs no lowering of its own, and one with images.
QUICK_FAILOVERS = {"llama-int8", "gemma4-int8", "qwen3_5-int8-text", "smolvlm-int8"}


def names():
    """A family, its quantization, and "text" if its tower is left out to save lowering it."""
    int8 = [(family, "int8") for family in (*FAMILIES, *DECODERS)]
    int4 = [(family, "int4") for family in ("llama", "gemma4", "qwen3_5", "gpt_oss")]
    for family, quantization in *int8, *int4:
        yield f"{family}-{quantization}"
        if family in SLOW_TO_LOWER and family not in ROUTED:
            yield f"{family}-{quantization}-text"


def on_every_bundle(is_quick):
    """In float16, only one bundle for each kind of cache is among the quick tests."""

    def case(name, dtype):
        is_slow = not is_quick(name) or (dtype is KVDType.FLOAT16 and name not in QUICK_FAILOVERS)
        is_slow |= name.partition("-")[0] in ONLY_IN_SLOW_TESTS or name == "gpt_oss-int4"
        return pytest.param(name, dtype, marks=[pytest.mark.slow] * is_slow)

    return pytest.mark.parametrize(
        ("name", "kv_dtype"), [case(*it) for it in product(names(), KVDType)]
    )


def needs_no_lowering(name):
    return name.endswith("-text") or name.partition("-")[0] not in SLOW_TO_LOWER


@pytest.fixture(scope="module")
def baseline_of(model_of, exported, int4_of):
    @cache
    def baseline_of(name, kv_dtype):
        family, quantization, *text = name.split("-")
        if quantization == "int4":
            return Baseline(int4_of(family, text_only=bool(text)), LONG_TOKENS, kv_dtype)
        return Baseline(exported(model_of(family), text_only=bool(text)), LONG_TOKENS, kv_dtype)

    return baseline_of


@pytest.fixture
def baseline(baseline_of, name, kv_dtype):
    return baseline_of(name, kv_dtype)


async def twice_together(engine, prompts):
    """Two rounds of answers to all the prompts at once, and the positions found in the cache."""

    async def answer(prompt):
        async with front.reserve(job(prompt)) as sequence:
            return [token async for token in front.generate(sequence)]

    async with AsyncEngine(engine) as front:
        answers = [await asyncio.gather(*map(answer, prompts)) for _ in range(2)]
        return answers, front.status().cached_positions


@on_every_bundle(is_quick=needs_no_lowering)
def test_any_chunk_size_gives_the_same_tokens(baseline):
    for chunk_size in 1, 64, 500:
        engine = plain_engine(baseline.bundle, chunk_size, baseline.settings.kv_dtype)
        answers = [list(engine.generate(job(prompt))) for prompt in baseline.prompts]
        assert answers == baseline.answers, chunk_size


@on_every_bundle(is_quick=needs_no_lowering)
async def test_a_batch_and_the_prefix_cache_give_the_same_tokens(baseline):
    (batched, cached), hits = await twice_together(
        Engine.load(baseline.bundle, baseline.settings), baseline.prompts
    )
    assert batched == cached == baseline.answers
    assert hits > 0


@on_every_bundle(is_quick=needs_no_lowering)
async def test_speculation_gives_the_same_tokens(baseline):
    answers = dict(zip(baseline.prompts, baseline.answers, strict=True))
    engine = feed_drafts(Engine.load(baseline.bundle, baseline.settings), answers, right=0.7)
    (batched, cached), _ = await twice_together(engine, baseline.prompts)
    assert batched == cached == baseline.answers
    assert 0 < engine.counters.accepted_tokens < engine.counters.drafted_tokens


@on_every_bundle(is_quick=lambda name: name in QUICK_FAILOVERS)
async def test_the_split_and_a_failover_give_the_same_tokens(baseline):
    async with AsyncExitStack() as exits:
        stack = Stack(lambda *_: baseline.bundle, exits)
        await stack.start(prefill=1, decode=2, kv_dtype=baseline.settings.kv_dtype)
        baseline.assert_relayed(await stack.client.generate(**baseline.short_request))

        for node in stack.decode:
            node.brake.allow(STEPS_BEFORE_THE_FAULT)
        async with stack.client.stream(**baseline.long_request) as stream:
            await anext(stream)
            await until(lambda: any(node.brake.holding for node in stack.decode))
            for node in stack.decode:
                node.brake.crash = node.brake.holding
                node.brake.allow()
            async for _ in stream:
                pass
        baseline.assert_moved(stream.answer)
        await stack.fleet.assert_nothing_leaked()
