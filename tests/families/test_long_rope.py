"""LongRoPE: short factors within the original context, long ones past it, by every route."""

import asyncio
from dataclasses import replace

import pytest
import torch

from kvrelay.core.block_keys import prompt_keys
from kvrelay.core.errors import PreemptedError
from kvrelay.core.job import Job, Prompt
from kvrelay.core.sampling import Sampling
from kvrelay.engine.async_engine import AsyncEngine
from kvrelay.engine.capacity import whole_layout
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import EngineSettings
from kvrelay.kv.block_files import SUBFOLDER
from kvrelay.prompt.prompter import Prompter
from kvrelay.runner import GenerationConfig, TextLLMRunner
from kvrelay.worker.settings import DiskSettings
from tests.families.variants import IDS, MOST_KL, ONE_IMAGE, copy_with, export, text_kl
from tests.scoring.test_engine import score, scoring
from tests.support.drafts import feed_drafts
from tests.support.reference import load_reference, processed, reference_logits
from tests.support.stack import stack
from tests.workers.fleet import until

__all__ = ["stack"]

SWITCH = 150  # inside the third block
TOKENS = 12
# Answers that end before the switch, end on it, pass it, and begin on either side of it.
LENGTHS = (100, SWITCH - TOKENS + 1, SWITCH - 5, SWITCH, SWITCH + 1, 200)
PROMPTS = [Prompt(IDS[:length]) for length in LENGTHS]
SAMPLED = GenerationConfig(
    max_new_tokens=TOKENS, temperature=1, seed=5, ignore_eos=True, logprobs=0
)


def long_rope(original, prefix=""):
    """Changes to a config whose heads turn 8 pairs of channels."""
    fields = {
        "rope_type": "longrope",
        "factor": 8.0,
        "original_max_position_embeddings": original,
        "short_factor": [1 + pair / 10 for pair in range(8)],
        "long_factor": [2.0 ** (pair + 1) for pair in range(8)],
    }
    return {f"{prefix}rope_parameters.{name}": value for name, value in fields.items()}


def job(prompt, **fields):
    return Job(prompt, Sampling(seed=5), TOKENS, logprobs=0, **fields)


def engine_of(bundle, **settings):
    return Engine.load(bundle, EngineSettings(threads=1, **settings))


def chosen(tokens):
    return [token.logprobs.chosen for token in tokens]


@pytest.fixture(scope="module")
def bundle(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long-rope")
    model = copy_with(model_of("llama"), folder / "model", long_rope(SWITCH))
    return export(model, folder / "bundle", "executorch")


@pytest.fixture(scope="module")
def alone(bundle):
    engine = engine_of(bundle, prefix_cache=False, speculate=False)
    return {prompt: list(engine.generate(job(prompt))) for prompt in PROMPTS}


@pytest.mark.parametrize("length", [60, 64, 65])
def test_a_prompt_has_the_logits_of_transformers(model_of, bundle_of, length):
    assert text_kl(bundle_of("phi3", "eager"), model_of("phi3"), IDS[:length]) < MOST_KL["eager"]


def test_phi_passes_its_original_context_as_transformers_does(model_of, bundle_of):
    ids, reference = IDS[:58], load_reference(model_of("phi3"))
    expected = reference.generate(
        torch.tensor([ids]),
        max_new_tokens=TOKENS,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    greedy = replace(job(Prompt(ids)), sampling=Sampling(temperature=0))
    tokens = list(engine_of(bundle_of("phi3", "eager")).generate(greedy))
    assert [token.id for token in tokens] == expected.sequences[0, len(ids) :].tolist()
    highest = [float(row.log_softmax(-1).max()) for row in expected.logits]
    assert chosen(tokens) == pytest.approx(highest, abs=0.02)


def test_keys_with_a_bias_turn_by_their_own_factors(model_of, tmp_path):
    model = copy_with(model_of("qwen2"), tmp_path / "model", long_rope(SWITCH))
    bundle = export(model, tmp_path / "out")
    assert max(text_kl(bundle, model, IDS[:length]) for length in (140, 300)) < MOST_KL["eager"]


def test_a_recurrent_state_and_an_image_are_computed_again_too(model_of, bundle_of, tmp_path):
    prompt = Prompter.from_bundle(bundle_of("qwen3_5", "eager")).prompt(ONE_IMAGE)
    changes = long_rope(len(prompt) + 3, "text_config.")
    model = copy_with(model_of("qwen3_5"), tmp_path / "model", changes)
    engine = engine_of(export(model, tmp_path / "out"))
    *earlier, last = engine.generate(job(prompt))
    (again,) = engine.generate(job(prompt, generated=tuple(token.id for token in earlier)))
    assert (again.id, again.logprobs.chosen) == (last.id, pytest.approx(*chosen([last]), abs=0.01))
    ids, images = processed(model, ONE_IMAGE)
    first = reference_logits(load_reference(model), ids, **images)[-1].log_softmax(-1)
    assert earlier[0].logprobs.chosen == pytest.approx(float(first[earlier[0].id]), abs=0.02)


def test_an_answer_is_computed_again_once(bundle, monkeypatch):
    engine, rows = engine_of(bundle, prefix_cache=False, speculate=False), []
    forward = engine.decoder.forward

    def counted(segments):
        rows.extend(each.long_rope for each in segments for _ in each.token_ids)
        return forward(segments)

    monkeypatch.setattr(engine.decoder, "forward", counted)
    list(engine.generate(job(Prompt(IDS[: SWITCH - 5]))))
    assert rows == [False] * SWITCH + [True] * (SWITCH - 5 + TOKENS - 1)


def test_no_block_has_one_key_on_both_sides(bundle):
    short, last_short, long = (
        prompt_keys(Prompt(IDS[:length]), bundle.config) for length in (130, SWITCH, SWITCH + 1)
    )
    assert short == last_short and len(long) == 2 and not set(short) & set(long)


@pytest.mark.parametrize("chunk_size", [13, 500])
async def test_batches_chunks_caches_and_drafts_change_no_token(bundle, alone, chunk_size):
    engine = feed_drafts(engine_of(bundle, chunk_size=chunk_size), alone, right=0.9)

    async def answer(prompt):
        async with front.reserve(job(prompt)) as sequence:
            return [token async for token in front.generate(sequence)]

    async with AsyncEngine(engine) as front:
        for _ in range(2):
            assert await asyncio.gather(*map(answer, PROMPTS)) == list(alone.values())
        assert [await answer(prompt) for prompt in PROMPTS] == list(alone.values())
        assert front.status().cached_positions and engine.counters.accepted_tokens


async def test_in_a_full_pool_the_younger_answer_makes_room(bundle, alone):
    """The two share two blocks, which the one that switches first must replace."""
    older, younger = Prompt(IDS[:SWITCH]), Prompt(IDS[: SWITCH - 5])
    engine = engine_of(bundle, kv_cache_bytes=4 * whole_layout(bundle).block_bytes)
    list(engine.generate(replace(job(younger), max_tokens=1)))
    async with (
        AsyncEngine(engine) as front,
        front.reserve(job(older)) as first,
        front.reserve(job(younger)) as second,
    ):
        assert [token async for token in front.generate(first)] == alone[older]
        with pytest.raises(PreemptedError):
            await anext(front.generate(second))
    assert engine.cache.allocator.in_use == 0


def test_an_answer_that_is_resumed_at_any_token_goes_on_the_same(bundle, alone):
    engine, prompt = engine_of(bundle), Prompt(IDS[: SWITCH - 5])
    for count in range(TOKENS):
        generated = tuple(token.id for token in alone[prompt][:count])
        assert list(engine.generate(job(prompt, generated=generated))) == alone[prompt][count:]


@pytest.mark.parametrize("prompt", PROMPTS, ids=len)
async def test_an_answers_scores_are_its_log_probabilities(bundle, alone, prompt):
    whole, engine = prompt.followed_by(tuple(t.id for t in alone[prompt])), engine_of(bundle)
    for start in (1, len(prompt), len(prompt) + 6):
        scores = await score(engine, scoring(whole, start))
        count = min(len(whole) - start, TOKENS)
        assert len(scores) == len(whole) - start
        assert [each.chosen for each in scores[-count:]] == chosen(alone[prompt][-count:])


async def test_a_handoff_and_the_disk_change_no_token(stack, bundle, alone, tmp_path):
    stack.bundle_of = lambda *_: bundle
    await stack.start(prefill=1, decode=2, disk=DiskSettings(tmp_path))
    options = {"max_tokens": TOKENS, "seed": 5, "ignore_eos": True}
    for prompt, tokens in alone.items():
        answer = await stack.decode[0].ask(job(prompt), stack.prefill[0])
        assert answer.ids == tuple(token.id for token in tokens) and answer.started.kv_bytes
    prompt = Prompt(IDS[: SWITCH - 5])
    ids = tuple(token.id for token in alone[prompt])
    for count in (5, 6):  # a failover just before the switch, and just after it
        moved = await stack.decode[0].ask(job(prompt, generated=ids[:count]), stack.prefill[0])
        assert moved.ids == ids[count:]
    await until(lambda: len(list((tmp_path / SUBFOLDER).glob("*.kv"))) >= 2 + 3)
    for prompt, tokens in alone.items():
        answer = await stack.decode[1].ask(job(prompt))
        assert answer.ids == tuple(token.id for token in tokens)
        assert (await stack.client.generate(prompt.token_ids, **options)).token_ids == answer.ids
    assert stack.decode[1].metric("disk_reads_total", result="hit") > 0


@pytest.mark.parametrize("kv_cache", [True, False])
def test_a_runner_gives_the_same_tokens_going_on_and_going_back(bundle, alone, kv_cache):
    runner = TextLLMRunner(bundle.path, threads=1, kv_cache=kv_cache)
    for prompt in [*PROMPTS, *PROMPTS[:1]]:
        runner.reset()
        runner.prefill(prompt.token_ids[:90])
        answer = runner.generate(prompt.token_ids[90:], SAMPLED)
        assert [each.chosen for each in answer.logprobs] == chosen(alone[prompt])


def test_a_kv_file_from_either_side_continues_the_same(bundle, alone, tmp_path):
    first, second = (TextLLMRunner(bundle.path, threads=1) for _ in range(2))
    for prompt in PROMPTS:
        first.prefill(prompt.token_ids[first.position :])
        first.save_kv(tmp_path / "kv")
        second.load_kv(tmp_path / "kv")
        answer = second.generate(config=SAMPLED)
        assert [each.chosen for each in answer.logprobs] == chosen(alone[prompt])
