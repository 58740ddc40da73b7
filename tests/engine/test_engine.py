"""The same job gives the same tokens, however the engine comes to compute it."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from kvrelay.core.errors import ComputeError, InvalidRequestError
from kvrelay.core.job import Job, Prompt, TokenRange
from kvrelay.core.request import Request
from kvrelay.core.sampling import Sampling
from kvrelay.engine.async_engine import MAX_UNREAD_TOKENS, AsyncEngine
from kvrelay.engine.capacity import whole_layout
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.prompt.prompter import Prompter
from tests.support.reference import noise_image, question


@pytest.fixture
def load(bundle_of):
    return lambda **settings: Engine.load(bundle_of("smolvlm"), EngineSettings(**settings))


def job_of(engine, seed, max_tokens=70):
    images = [noise_image(seed)] * (seed % 2)
    sampling = Sampling(temperature=seed % 3 / 2, seed=seed)
    chat = question(f"{seed} tell me more. " * (1 + 3 * seed), *images)
    return Prompter.from_bundle(engine.bundle).resolve(
        Request(chat, sampling, max_tokens, ignore_eos=True, logprobs=1)
    )


async def answer(front, job):
    async with front.reserve(job) as sequence:
        return [token async for token in front.generate(sequence)]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_tokens_and_logprobs_are_the_same_alone_batched_and_cached(load):
    alone = load(prefix_cache=False, chunk_size=13)
    jobs = [job_of(alone, seed) for seed in range(9)]
    expected = [list(alone.generate(job)) for job in jobs]
    assert len({tuple(token.id for token in tokens) for tokens in expected}) == len(jobs)
    async with AsyncEngine(load()) as front:
        assert await asyncio.gather(*(answer(front, job) for job in jobs)) == expected
        assert front.status().cached_positions == 0
        assert await asyncio.gather(*(answer(front, job) for job in jobs)) == expected
        assert front.status().cached_positions > 0
        await until(lambda: front.status().blocks_in_use == 0)


@pytest.mark.parametrize("done", [1, 30, 69])
def test_an_answer_continues_exactly_from_its_tokens(load, done):
    engine = load(prefix_cache=False)
    job = job_of(engine, seed=5)
    tokens = list(engine.generate(job))
    resumed = replace(job, generated=tuple(token.id for token in tokens[:done]))
    assert list(engine.generate(resumed)) == tokens[done:]


async def test_one_row_of_nan_fails_one_request_and_not_the_batch(load):
    engine = load(prefix_cache=False)
    good, bad = job_of(engine, seed=2, max_tokens=200), job_of(engine, seed=4)
    expected = list(engine.generate(good))
    async with AsyncEngine(engine) as front, front.reserve(bad) as sequence:
        async for _ in front.prefill(sequence):
            pass
        size = whole_layout(engine.bundle).position_bytes
        front.write_kv(sequence, 0, 0, np.full(size // 2, np.nan, np.float16).tobytes())
        beside = asyncio.create_task(answer(front, good))
        with pytest.raises(ComputeError):
            [token async for token in front.generate(sequence)]
        assert await beside == expected


@pytest.mark.parametrize("cached", [64, 70])
async def test_expecting_kv_spares_every_cached_position(load, cached):
    engine = load(prefix_cache=False)
    job = Job(Prompt(tuple(range(100, 260))))
    async with AsyncEngine(engine) as front, front.reserve(job) as sequence:
        async for _ in front.prefill(sequence):
            pass
        sequence.num_cached_tokens = cached

        def read(start, count):
            return bytes(front.read_kv(sequence, 0, start, count))

        held, last = (read(*part) for part in [(0, cached), (128, 32)])
        front.expect_kv(sequence)
        await until(lambda: read(128, 32) != last)
        assert read(0, cached) == held


@pytest.mark.slow
async def test_an_unread_answer_rests_and_then_goes_on(load):
    engine = load()
    job = job_of(engine, seed=2, max_tokens=1800)
    expected = list(engine.generate(job))
    async with AsyncEngine(engine) as front, front.reserve(job) as sequence:
        tokens = front.generate(sequence)
        first = await anext(tokens)
        await until(lambda: sequence.paused)
        await answer(front, job_of(engine, seed=1))
        resting_at = sequence.generated
        await answer(front, job_of(engine, seed=3))
        assert MAX_UNREAD_TOKENS <= sequence.generated == resting_at < job.max_tokens
        assert [first, *[token async for token in tokens]] == expected


def test_jobs_that_would_reach_out_of_bounds_are_refused(load):
    engine = load()
    seeing = job_of(engine, seed=1).prompt
    misplaced = replace(seeing.images[0], spans=(TokenRange(len(seeing) - 1, 4),))
    for job, cause in [
        (Job(Prompt(())), "empty"),
        (Job(Prompt((1, 512))), "token id 512"),
        (Job(Prompt((1, -1))), "token id -1"),
        (Job(Prompt((1,)), max_tokens=5, generated=(9999,)), "token id 9999"),
        (Job(Prompt((1,)), Sampling(logit_bias={512: 1.0})), "logit_bias"),
        (Job(Prompt((1,) * 2048)), "2048 tokens"),
        (Job(replace(seeing, images=(misplaced,))), "image 1"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            list(engine.generate(job))
    assert engine.cache.allocator.in_use == 0


def test_a_small_pool_ends_the_same_answer_sooner(load):
    whole = load()
    small = load(kv_cache_bytes=2 * 64 * whole_layout(whole.bundle).position_bytes)
    job = Job(Prompt(tuple(range(10, 130))), Sampling(seed=1), max_tokens=12)

    tokens = list(small.generate(job))

    assert [token.id for token in tokens] == [token.id for token in whole.generate(job)][:8]
    assert tokens[-1].finish_reason == "length"
    with pytest.raises(InvalidRequestError, match="no room in a context of 128"):
        small.sequence(Job(Prompt((1,) * 128)))
