"""Drafts are as long as pays, by costs that the test makes up."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from kvrelay.core.config import TextConfig
from kvrelay.core.job import Token
from kvrelay.core.layers import AttentionLayer, Experts, Heads
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import SequenceStatus
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.speculation.expert_reads import ExpertReads
from kvrelay.engine.speculation.speculator import AcceptanceTracker, Speculator, _Budget
from kvrelay.engine.speculation.step_costs import MAX_ROWS, StepCosts
from tests.workers.fleet import job_of, text


def in_tiles(rows):
    return 1.0 if rows <= 4 else 1.0 + 0.9 * -(-rows // 8)


def second_row_dear(rows):
    return 1.0 if rows == 1 else 1.8 + rows / 50


def by_the_row(rows):
    return float(rows)


@pytest.fixture(scope="module")
def answer(bundle_of):
    engine = Engine.load(bundle_of("llama"), EngineSettings(speculate=False))
    return [token.id for token in engine.generate(job_of(text(9), 300))]


def run(bundle, jobs, cost, callers=("",), priced_as=None):
    """Each step's rows and tokens, in an engine that measures `cost` of its rows.

    `priced_as` is the config of the model that its speculator takes it for.
    """
    engine, steps = Engine.load(bundle), []
    if priced_as:
        engine.speculator = Speculator(priced_as, engine.cache, engine.context, None)
    forward, measure = engine.decoder.forward, engine.speculator.measure
    rows = []
    engine.decoder.forward = lambda segments: (
        rows.append(sum(len(each.token_ids) for each in segments)) or forward(segments)
    )
    engine.speculator.measure = lambda seconds: measure(cost(rows[-1]))
    for number, job in enumerate(jobs):
        sequence = engine.sequence(job, caller=callers[number % len(callers)])
        engine.scheduler.add(sequence)
        sequence.status = SequenceStatus.GENERATING
    while (events := engine.step()) is not None:
        steps.append((rows[-1], sum(isinstance(event, Token) for _, event in events)))
    return steps[1:]


def rate(steps, cost):
    return sum(tokens for _, tokens in steps) / sum(cost(rows) for rows, _ in steps)


def predicting(answer, wrong_every=None):
    wrong = range(wrong_every, len(answer), wrong_every) if wrong_every else ()
    prediction = tuple(1 if at in wrong else token for at, token in enumerate(answer))
    return replace(job_of(text(9), len(answer)), prediction=prediction)


@pytest.mark.parametrize(
    ("cost", "wrong_every", "least"),
    [
        (in_tiles, None, 4),
        (in_tiles, 6, 1.7),
        (second_row_dear, None, 6),
        (second_row_dear, 1, 0.97),
        (by_the_row, 6, 0.9),
    ],
)
def test_the_rate_follows_what_rows_cost(bundle_of, answer, cost, wrong_every, least):
    assert rate(run(bundle_of("llama"), [predicting(answer, wrong_every)], cost), cost) >= least


def test_a_full_batch_gets_no_drafts(bundle_of, answer):
    steps = run(bundle_of("llama"), [predicting(answer[:30])] * MAX_ROWS, lambda rows: 1.0)
    assert {rows for rows, _ in steps[2:]} <= set(range(MAX_ROWS + 1))
    assert [tokens for _, tokens in steps].count(MAX_ROWS) > 25


def test_one_callers_drafts_take_only_the_spare_rows_from_another(bundle_of, answer):
    jobs = [predicting(answer[:60]), job_of(text(9, seed=1), 60)]
    steps = run(bundle_of("llama"), jobs, lambda rows: 1.0, callers="ab")
    assert max(rows for rows, _ in steps[:10]) == 2 + EngineSettings.spare_rows


def test_one_slow_step_is_overlooked_and_a_busy_spell_is_forgotten(bundle_of):
    costs = StepCosts(ExpertReads(bundle_of("llama").config.text), answers=1)
    for drafted, seconds in (0, 9.0), (0, 1.0), (2, 5.0), (2, 5.0), (4, 7.0):
        costs.add(drafted, seconds)
    plain, one, two, _, four = costs.seconds(4)
    assert (plain, two) == (1.0, 5.0)
    assert plain < one < two < four < 7

    for _ in range(600):
        costs.add(0, 1.0)
    assert costs.seconds(2)[2] < 1.1


# The shape of granite-3.1-1b-a400m, whose rows each choose 8 of 32 experts.
ROUTED = AttentionLayer(Heads(16, 8, 64), 0, None, experts=Experts(32, 8, 512))
GRANITE = TextConfig(1024, 49155, 4096, 1e-6, (ROUTED,) * 24)
DENSE = replace(GRANITE, layers=(replace(ROUTED, mlp_size=4096, experts=None),) * 24)


@functools.cache
def by_its_experts(rows):
    """Granite's weights that so many rows read, in those of one row, by drawing their experts.

    Two in five of a later row's choices are the first row's.
    """
    rng = np.random.default_rng(rows)
    chosen = rng.random((1000, rows, 32)).argsort()[:, :, :8]
    chosen = np.where(rng.random(chosen.shape) < 0.4, chosen[:, :1], chosen)
    distinct = np.mean([len(np.unique(step)) for step in chosen])
    others, expert = 24 * 3072 * 1024 + 49155 * 1024, 24 * 3 * 512 * 1024
    return (others + distinct * expert) / (others + 8 * expert)


def with_plain_steps(text, answers):
    costs = StepCosts(ExpertReads(text), answers)
    costs.add(0, 1.0)
    costs.add(0, 1.0)
    return costs


@pytest.mark.parametrize("answers", [1, 4])
def test_rows_that_were_never_timed_cost_their_extra_experts(answers):
    routed, dense = (with_plain_steps(it, answers).seconds(12) for it in (GRANITE, DENSE))
    drawn = [by_its_experts(answers + more) / by_its_experts(answers) - 1 for more in range(13)]
    np.testing.assert_allclose(np.subtract(routed, dense), drawn, atol=0.02)


def test_one_timed_draft_prices_the_shorter_ones_on_the_same_curve():
    costs = with_plain_steps(GRANITE, 1)
    for _ in range(2):
        costs.add(12, by_its_experts(13))
    np.testing.assert_allclose(costs.seconds(12), [*map(by_its_experts, range(1, 14))], rtol=0.07)


def test_a_lucky_choice_of_experts_does_not_set_the_price():
    costs = with_plain_steps(GRANITE, 1)
    for seconds in 1.5, 1.1, 1.5, 9.0, 1.6:
        costs.add(1, seconds)
    assert costs.seconds(1)[1] == 1.5


@pytest.mark.parametrize(("wrong_every", "least"), [(2, 0.95), (None, 3)])
def test_a_short_answer_on_experts_loses_nothing_to_tries(bundle_of, answer, wrong_every, least):
    def rate_as(text):
        jobs = [predicting(answer[:80], wrong_every)]
        return rate(run(bundle_of("llama"), jobs, by_its_experts, priced_as=text), by_its_experts)

    assert rate_as(GRANITE) >= least
    if wrong_every:
        assert rate_as(DENSE) < rate_as(GRANITE) - 0.01


def test_a_draft_model_with_experts_pays_for_its_second_row():
    budget, tracker = _Budget(1, [1.0] * 9), AcceptanceTracker(None, prior=0.75)
    dense, routed = (0.65 * ExpertReads(it).growth(1, 1) for it in (DENSE, GRANITE))
    assert budget.gains_by_more(tracker, 8, 0.65, dense, [], [])
    assert not budget.gains_by_more(tracker, 8, 0.65, routed, [], [])
