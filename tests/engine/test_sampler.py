"""The sampler against transformers' logits processors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from kvrelay.core.errors import ComputeError
from kvrelay.core.job import Job, Prompt
from kvrelay.core.sampling import Sampling
from kvrelay.engine.sampler import Sampler, draw, logprobs_of, noise

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)


def sampler(prompt=(1,), generated=(), **settings):
    return Sampler(Job(Prompt(prompt), Sampling(**settings), 99, generated=generated), len(LOGITS))


@pytest.mark.parametrize(
    "settings",
    [
        Sampling(),
        Sampling(temperature=0.6),
        Sampling(top_k=5),
        Sampling(top_p=0.8),
        Sampling(min_p=0.1),
        Sampling(temperature=1.7, top_k=12, top_p=0.9, min_p=0.2),
    ],
)
def test_tokens_are_drawn_with_transformers_probabilities(settings):
    scores = torch.from_numpy(LOGITS)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy()
    draws = [draw(LOGITS, settings, (index + 0.5) / 2000) for index in range(2000)]
    shares = np.bincount(draws, minlength=len(LOGITS)) / 2000
    np.testing.assert_allclose(shares, expected, atol=6e-4)
    assert not shares[expected == 0].any()


def test_noise_is_uniform_and_depends_on_seed_choice_and_position():
    values = [
        noise(Sampling(seed=seed, choice_index=choice), position)
        for seed in (0, 1, 2**64 - 1)
        for choice in range(3)
        for position in range(1000)
    ]
    assert len(set(values)) == len(values)
    np.testing.assert_allclose(np.histogram(values, 10, (0, 1))[0], 900, atol=100)


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": 1e-40}, {"temperature": 5e-324}, {"top_p": 1e-9}, {"top_p": 0}),
        *({"top_k": 1}, {"min_p": 1}),
    ],
)
def test_extreme_settings_are_greedy(settings):
    assert {sampler(seed=seed, **settings).sample(LOGITS) for seed in range(20)} == {
        LOGITS.argmax()
    }


def test_a_huge_temperature_never_picks_a_forbidden_token():
    logits = np.where(np.arange(40) % 2, LOGITS, -np.inf).astype(np.float32)
    settings = Sampling(temperature=1e308, top_k=2**32 - 1)
    assert {draw(logits, settings, u / 200) for u in range(200)} == set(range(1, 40, 2))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-9}])
def test_a_tie_takes_the_lowest_id(settings):
    assert sampler(**settings).sample(np.array([0, 3, 1, 3, 3], np.float32)) == 1


def test_repetition_penalty_matches_transformers():
    ours, ids = sampler(prompt=(3, 6), temperature=0, repetition_penalty=3.0), [3, 6]
    for _ in range(25):
        processor = transformers.RepetitionPenaltyLogitsProcessor(3.0)
        ids.append(int(processor(torch.tensor([ids]), torch.tensor(LOGITS)[None]).argmax()))
        assert ours.sample(LOGITS) == ids[-1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.0}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.4}, [0, 0, 1, 0, 1]),
        ({"logit_bias": {2: 9.0}}, [2] * 5),
    ],
)
def test_penalties_count_the_answer_and_not_the_prompt(settings, expected):
    ours = sampler(prompt=(0,), temperature=0, **settings)
    assert [ours.sample(np.array([2, 1.5, -5], np.float32)) for _ in expected] == expected


@pytest.mark.parametrize("window", [1, 2, 5, 99])
def test_a_window_shows_the_penalty_only_the_latest_tokens(window):
    ids = [int(token) for token in np.argsort(-LOGITS)[:3]]
    ours = sampler(tuple(ids), temperature=0, repetition_penalty=9.0, penalty_window=window)
    processor = transformers.RepetitionPenaltyLogitsProcessor(9.0)
    for _ in range(15):
        scores = processor(torch.tensor([ids[-window:]]), torch.tensor(LOGITS)[None])
        ids.append(int(scores.argmax()))
        assert ours.sample(LOGITS) == ids[-1]


def test_a_use_that_has_left_the_window_costs_nothing():
    ours = sampler(temperature=0, frequency_penalty=0.4, penalty_window=2)
    assert [ours.sample(np.array([2, 1.5], np.float32)) for _ in range(6)] == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("handed_over", range(5))
def test_min_tokens_matches_transformers_from_wherever_an_answer_is_taken_over(handed_over):
    best, second, third = (int(token) for token in np.argsort(-LOGITS)[:3])
    processor = transformers.MinNewTokensLengthLogitsProcessor(1, 4, [best, second])
    ids = [1]
    while ids[-1] != best:
        ids.append(int(processor(torch.tensor([ids]), torch.tensor(LOGITS)[None]).argmax()))
    assert ids[1:] == [third] * 4 + [best]

    job = Job(Prompt((1,)), Sampling(temperature=0, min_tokens=4), 99, frozenset({best, second}))
    ours = Sampler(replace(job, generated=(third,) * handed_over), len(LOGITS))
    assert [ours.sample(LOGITS) for _ in range(5 - handed_over)] == ids[1 + handed_over :]


def test_min_tokens_gives_way_when_only_a_stop_token_is_allowed():
    job = Job(Prompt((1,)), Sampling(seed=1, min_tokens=4), 99, frozenset({2, 77}))
    assert Sampler(job, 3).sample(np.array([-np.inf, -np.inf, 0], np.float32)) == 2


def test_a_new_sampler_continues_from_the_tokens_alone():
    job = Job(Prompt((1, 2)), Sampling(seed=5, frequency_penalty=0.5, repetition_penalty=1.3), 99)
    first = Sampler(job, len(LOGITS))
    tokens = tuple(first.sample(LOGITS) for _ in range(30))
    second = Sampler(replace(job, generated=tokens[:11]), len(LOGITS))
    assert tuple(second.sample(LOGITS) for _ in range(19)) == tokens[11:]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error(bad):
    with pytest.raises(ComputeError):
        sampler(temperature=0).sample(np.append(LOGITS, np.float32(bad)))


def test_logprobs_match_torch():
    expected = torch.from_numpy(LOGITS).log_softmax(-1)
    values, ids = expected.topk(3)
    logprobs = logprobs_of(LOGITS, 7, 3)
    assert logprobs.chosen == pytest.approx(float(expected[7]), abs=1e-5)
    assert [token for token, _ in logprobs.top] == ids.tolist()
    assert [value for _, value in logprobs.top] == pytest.approx(values.tolist(), abs=1e-5)
