"""Speculation changes no token and no log probability, whatever the drafts are."""

import asyncio
import json
import random
from concurrent.futures import Future
from dataclasses import replace

import pytest

from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.core.errors import ComputeError, PreemptedError
from kvrelay.core.job import AnswerStructure, Job, Prompt, Token, ToolCallSpec
from kvrelay.core.request import Request
from kvrelay.core.sampling import Constraint, Sampling
from kvrelay.engine.async_engine import MAX_UNREAD_TOKENS, AsyncEngine
from kvrelay.engine.capacity import whole_layout
from kvrelay.engine.engine import Engine
from kvrelay.engine.sampler import Sampler
from kvrelay.engine.sequence import SequenceStatus
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.speculation.step_costs import MAX_ROWS
from kvrelay.prompt.prompter import Prompter
from tests.support.drafts import feed_drafts, fix_costs
from tests.support.lowering import on_executorch
from tests.support.reference import noise_image, question
from tests.workers.fleet import job_of, text, until

ITEM = {"kind": {"enum": ["first", "second"]}, "is_open": {"type": "boolean"}}
SCHEMA = {
    "type": "array",
    "minItems": 2,
    "maxItems": 3,
    "items": {"properties": ITEM, "required": [*ITEM], "type": "object", "maxProperties": 2},
}
CONSTRAINTS = [
    Constraint("json_schema", (json.dumps(SCHEMA),)),
    Constraint("regex", (r"(item [0-9]{2}, ){9}",)),
    Constraint("choices", ("the first of them", "the second of them")),
]


def random_request(seed):
    rng = random.Random(seed)
    sampling = Sampling(
        temperature=(0, 0.7, 1.5)[seed % 3],
        top_k=rng.choice((0, 3, 40)),
        top_p=rng.choice((1.0, 0.9)),
        seed=seed,
        repetition_penalty=rng.choice((1.0, 1.3)),
        presence_penalty=rng.choice((0.0, 0.8)),
        frequency_penalty=rng.choice((0.0, -0.2, 0.3)),
        penalty_window=rng.choice((0, 5)),
        min_tokens=rng.choice((0, 2)),
    )
    constraint = CONSTRAINTS[seed // 2 % 3] if seed % 2 else None
    return Request(
        text(rng.randint(20, 64), seed),
        sampling,
        max_tokens=rng.choice((2, 7, 60, 90, 130)),
        ignore_eos=not constraint,
        logprobs=rng.choice((0, 3)),
        constraint=constraint,
        stop_token_ids=tuple(rng.sample(range(100, 400), 0 if constraint else rng.choice((0, 12)))),
    )


def load(bundle, blocks=64, **settings):
    pool = blocks * BLOCK_SIZE * whole_layout(bundle).position_bytes
    return Engine.load(bundle, EngineSettings(threads=1, kv_cache_bytes=pool, **settings))


@pytest.fixture(scope="module")
def plain(bundle_of):
    return load(bundle_of("llama"), speculate=False, prefix_cache=False)


@pytest.fixture(scope="module")
def cases(plain):
    """Jobs, and by its prompt each one's tokens without speculation."""
    prompter = Prompter.from_bundle(plain.bundle)
    jobs = [prompter.resolve(random_request(seed)) for seed in range(18)]
    answers = {job.prompt: list(plain.generate(job)) for job in jobs}
    assert {tokens[-1].finish_reason for tokens in answers.values()} == {"stop", "length"}
    assert plain.counters.drafted_tokens == 0
    return jobs, answers


def like(plain, **settings):
    """Another engine, which need not compile the same grammars again."""
    engine = load(plain.bundle, **settings)
    engine.grammars = plain.grammars
    return engine


async def resubmitting(front, job):
    tokens = []
    while not (tokens and tokens[-1].finish_reason):
        try:
            so_far = tuple(token.id for token in tokens)
            async with front.reserve(replace(job, generated=so_far), len(so_far)) as sequence:
                async for token in front.generate(sequence):
                    tokens.append(token)
        except PreemptedError:
            pass
    return tokens


@pytest.mark.parametrize("right", [0, 0.7, 1, None], ids=["wrong", "some", "right", "its own"])
async def test_random_requests_give_the_same_tokens_under_pressure(plain, cases, right):
    jobs, answers = cases
    engine = like(plain, blocks=6)
    fix_costs(engine) if right is None else feed_drafts(engine, answers, right)

    async with AsyncEngine(engine) as front:
        got = await asyncio.gather(*(resubmitting(front, job) for job in jobs))
        await until(lambda: front.status().active == 0)
        status = front.status()

    assert got == [answers[job.prompt] for job in jobs]
    assert (status.blocks_in_use, status.preemptions > 0) == (0, True)
    assert (
        status.drafted_tokens == sum(t.draft_result.drafted for tokens in got for t in tokens) > 50
    )
    assert (status.accepted_tokens > 0) == (right != 0)
    assert status.accepted_tokens < status.drafted_tokens or right == 1
    assert status.accepted_tokens > status.generated_tokens / 2 or right != 1


def test_only_accepted_tokens_reach_the_prefix_cache(plain):
    job = job_of(text(30), 170)
    answer = list(plain.generate(job))
    later = job_of(job.prompt.followed_by(tuple(token.id for token in answer)), 1)
    engine = feed_drafts(like(plain), {job.prompt: answer}, right=0.8)

    assert list(engine.generate(job)) == answer
    computed = engine.counters.prompt_positions
    assert list(engine.generate(later)) == list(plain.generate(later))
    assert engine.counters.prompt_positions - computed == 200 - 3 * BLOCK_SIZE


@pytest.mark.parametrize("seed", range(4))
def test_an_answer_cancelled_amid_late_masks_leaves_only_right_kv(plain, seed):
    """An agent's turns, since the cache also keeps their last, partly filled block."""
    rng, tasks = random.Random(seed), []
    job = job_of(
        text(BLOCK_SIZE + 20, seed), 90, structure=AnswerStructure(calls=ToolCallSpec("plain", ()))
    )
    answer = list(plain.generate(job))
    engine = feed_drafts(like(plain), {job.prompt: answer}, right=0.8)
    start = engine.background.start
    engine.background.start = lambda kind, size, work, caller: (
        tasks.append((future := Future(), work)) or future
    )
    with engine.hold(job) as sequence:
        sequence.status, stop = SequenceStatus.GENERATING, rng.randint(30, 70)
        while sequence.generated < stop or not sequence.draft.tokens:
            while tasks:
                future, work = tasks.pop()
                future.set_result(work())
            engine.step()
        said, unchecked = sequence.token_ids.copy(), sequence.draft.tokens
    assert engine.cache.allocator.in_use == 0

    engine.background.start = start
    for rest in unchecked, tuple(token.id for token in answer[sequence.generated :]):
        later = replace(job, prompt=Prompt((*said, *rest, 200)), max_tokens=1)
        computed = engine.counters.prompt_positions
        assert list(engine.generate(later)) == list(plain.generate(later))
        assert engine.counters.prompt_positions - computed <= len(rest) + 1


def test_a_draft_stops_at_the_context_and_takes_no_block_from_another(plain):
    job = job_of(text(50), 500)
    answer = list(like(plain, blocks=2, speculate=False).generate(job))
    engine = feed_drafts(like(plain, blocks=2), {job.prompt: answer}, right=1)
    assert (list(engine.generate(job)), len(answer)) == (answer, 2 * BLOCK_SIZE - 50)

    feed_drafts(engine, {job.prompt: answer}, right=0)
    with engine.hold(job_of(text(9, seed=1))):  # the only other block
        got = list(engine.generate(replace(job, max_tokens=15)))
    assert [token.id for token in got] == [token.id for token in answer[:15]]
    assert engine.counters.preemptions == engine.cache.allocator.in_use == 0


@pytest.mark.parametrize("right", [0, 1])
def test_no_block_stays_lent_to_a_draft_whose_masks_are_late(plain, right):
    job = job_of(text(60), 140, constraint=Constraint("regex", ("[a-z]{900}",)))
    answer, got = list(plain.generate(job)), []
    engine = feed_drafts(like(plain), {job.prompt: answer}, right)
    tasks = []

    def postpone(kind, size, work, caller):
        tasks.append((future := Future(), work))
        return future

    engine.background.start = postpone
    with engine.hold(job) as sequence:
        sequence.status = SequenceStatus.GENERATING
        while sequence.status is SequenceStatus.GENERATING:
            got += [event for _, event in engine.step() or ()]
            assert engine.cache.allocator.in_use <= -(-sequence.length // BLOCK_SIZE)
            while tasks:
                future, work = tasks.pop()
                future.set_result(work())
    assert (got, engine.counters.drafted_tokens > 100) == (answer, True)


def test_the_tokens_before_a_fault_in_the_same_step_still_come(plain, monkeypatch):
    job = job_of(text(20), 40)
    answer, sample = list(plain.generate(job)), Sampler.sample
    engine = fix_costs(like(plain))
    samples = iter(range(40))

    def fail_the_fifth(self, logits):
        return sample(self, logits * (float("nan") if next(samples) == 4 else 1))

    monkeypatch.setattr(Sampler, "sample", fail_the_fifth)
    with engine.hold(replace(job, prediction=tuple(token.id for token in answer))) as sequence:
        sequence.status = SequenceStatus.GENERATING
        *tokens, fault = [event for _ in range(2) for _, event in engine.step()]
    assert (tokens, type(fault)) == (answer[:4], ComputeError)


async def test_an_unread_answer_rests_although_its_drafts_are_right(plain):
    job = job_of(text(20), 700)
    answer = list(plain.generate(job))
    engine = fix_costs(like(plain))
    forward, loop = engine.decoder.forward, asyncio.get_running_loop()

    def after_delivery(segments):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
        return forward(segments)

    engine.decoder.forward = after_delivery
    job = replace(job, prediction=tuple(token.id for token in answer))
    async with AsyncEngine(engine) as front, front.reserve(job) as sequence:
        tokens = front.generate(sequence)
        first = await anext(tokens)
        await until(lambda: sequence.paused)
        await resubmitting(front, job_of(text(5, seed=1)))
        assert sequence.generated <= MAX_UNREAD_TOKENS + 2 * MAX_ROWS
        assert [first, *[token async for token in tokens]] == answer


@pytest.mark.parametrize("family", on_executorch(["smolvlm", "mllama"]))
def test_drafts_change_nothing_after_an_image(bundle_of, family):
    bundle = bundle_of(family)
    request = Request(question("What?", noise_image(1)), Sampling(seed=1), 70, ignore_eos=True)
    job = replace(Prompter.from_bundle(bundle).resolve(request), logprobs=2)
    answer = list(Engine.load(bundle, EngineSettings(speculate=False)).generate(job))
    engine = feed_drafts(Engine.load(bundle), {job.prompt: answer}, right=0.7)

    assert list(engine.generate(job)) == answer
    assert 0 < engine.counters.accepted_tokens < engine.counters.drafted_tokens


def test_a_backend_whose_logits_depend_on_the_batch_does_not_speculate(bundle_of):
    engine = Engine.load(bundle_of("llama", "eager"))
    job = Job(Prompt((7,) * 30), Sampling(logit_bias={7: 100.0}), 30, prediction=(7,) * 30)
    assert list(engine.generate(job))[:-1] == [Token(7)] * 29
    assert engine.counters.drafted_tokens == 0
