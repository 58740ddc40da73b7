"""A runner whose state cannot go back: earlier positions, interrupts, KV files and draft models."""

import pytest
from safetensors import safe_open

from kvrelay.core.errors import DamagedKVError
from kvrelay.core.sampling import Sampling
from kvrelay.runner import GenerationConfig, LlavaRunner, TextLLMRunner
from tests.runners.cases import watch_passes
from tests.runners.test_kv_file import rewrite
from tests.speculation.test_drafters import drafted_by, plainly
from tests.workers.fleet import job_of, text

SAMPLED = GenerationConfig(max_new_tokens=8, seed=3, ignore_eos=True, logprobs=0)
DOCUMENT, QUESTION = text(330), text(9, seed=1)


@pytest.fixture
def runner_of(bundle):
    return lambda **options: TextLLMRunner(bundle.path, threads=1, speculate=False, **options)


@pytest.fixture
def cold(runner_of):
    runner = runner_of(kv_cache=False)

    def cold(ids):
        runner.reset()
        return content(runner.generate(ids, SAMPLED))

    return cold


def content(answer):
    return answer.token_ids, answer.logprobs


def test_it_goes_on_from_its_state_and_back_by_its_snapshots(bundle, cold, monkeypatch):
    runner = LlavaRunner(bundle.path, threads=1, speculate=False)
    runner.prefill_prompt(DOCUMENT, 0)
    passes = watch_passes(monkeypatch, runner)
    for position, first in (330, 330), (325, 320), (300, 0), (300, 256), (0, 0):
        passes.clear()
        answer = runner.generate_from_pos(QUESTION, None, position, config=SAMPLED)
        assert (content(answer), passes[0][0]) == (cold(DOCUMENT[:position] + QUESTION), first)


def test_an_interrupt_inside_a_step_leaves_no_wrong_state(runner_of, cold, monkeypatch):
    runner = runner_of()
    runner.prefill(DOCUMENT)
    decoder = runner._conversation.session.engine.decoder
    forward = decoder.forward

    def interrupted(segments):
        forward(segments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoder, "forward", interrupted)
        runner.prefill(QUESTION)
    assert content(runner.generate(QUESTION, SAMPLED)) == cold(DOCUMENT + QUESTION)


def test_a_kv_file_holds_the_state_under_its_own_format(runner_of, cold, tmp_path, monkeypatch):
    saver, loader, path = runner_of(), runner_of(), tmp_path / "kv"
    saver.prefill(DOCUMENT)
    saver.save_kv(path)
    unrounded = runner_of(kv_dtype="float16")
    unrounded.prefill(DOCUMENT)
    unrounded.save_kv(tmp_path / "float16")
    for saved, version in (path, "3"), (tmp_path / "float16", "2"):
        with safe_open(saved, "numpy") as file:
            assert file.metadata()["format_version"] == version

    loader.generate(DOCUMENT[:200] + QUESTION, SAMPLED)
    assert loader.load_kv(path) == 330
    passes = watch_passes(monkeypatch, loader)
    assert content(loader.generate(config=SAMPLED)) == cold(DOCUMENT)
    assert passes[0] == (330, 1)

    for seal, change, cause in (
        (False, lambda state: state ^ 1, "checksum"),
        (True, lambda state: state[:-2], "state has"),
        (True, lambda state: None, "state has 0 bytes"),
    ):
        rewrite(path, seal=seal, state=change)
        with pytest.raises(DamagedKVError, match=cause):
            loader.load_kv(path)


def test_a_recurrent_model_that_drafts_for_itself_is_always_right(bundle, monkeypatch):
    engine = drafted_by(bundle, bundle, monkeypatch)
    for seed in range(5):  # more answers than it has slots, and prompts of several chunks
        job = job_of(text(10 + 70 * seed, seed), 40, sampling=Sampling(seed=seed))
        assert list(engine.generate(job)) == plainly(bundle, job)
    assert engine.counters.accepted_tokens == engine.counters.drafted_tokens > 100
