"""A short `make chaos`, and that its verdict catches each kind of failure."""

from dataclasses import replace

import pytest

from kvrelay.client import Answer, Stats, UnavailableError
from kvrelay.core.limits import MIB
from tests.chaos.experiment import run_chaos
from tests.chaos.faults import CYCLE, REQUESTS_PER_FAULT, Fault, Moves
from tests.chaos.report import Report

ANSWER = Answer("ab", (1, 2), "length", 7, Stats(3, 2))
GOOD = Report(
    requests=[],
    calm=[ANSWER],
    disturbed=[replace(ANSWER, stats=Stats(3, 2, migrations=1))],
    faults=[Fault("decode", "kill", Moves(2, 0)), Fault("prefill", "kill", Moves(0, 1))],
    blocks_in_use=0,
    memory={"decode-0": (400 * MIB, 402 * MIB)},
)


@pytest.mark.slow
def test_answers_survive_every_harm_to_both_roles(bundle_of, tmp_path):
    report = run_chaos(bundle_of("smolvlm"), tmp_path, len(set(CYCLE)) * REQUESTS_PER_FAULT)

    assert report.problems(migrations=2, handoffs=1) == [], str(report)
    assert {(fault.role, fault.harm) for fault in report.faults} == set(CYCLE)


def test_a_good_run_passes():
    assert GOOD.problems(migrations=2, handoffs=1) == []


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"disturbed": [replace(ANSWER, token_ids=(1, 3))]}, "changed"),
        ({"disturbed": [replace(ANSWER, finish_reason="stop")]}, "changed"),
        ({"disturbed": [UnavailableError("gone")]}, "failed: gone"),
        ({"calm": [UnavailableError("gone")]}, "without any fault"),
        ({"faults": [Fault("prefill", "kill", Moves(1, 1))]}, "1 mid-answer migrations"),
        ({"faults": [Fault("decode", "kill", Moves(2, 5))]}, "0 interrupted handoffs"),
        ({"blocks_in_use": 3}, "3 KV blocks"),
        ({"memory": {"decode-0": (400 * MIB, 430 * MIB)}}, "grew by 30 MiB"),
    ],
)
def test_a_bad_run_is_named(change, problem):
    (found,) = replace(GOOD, **change).problems(migrations=2, handoffs=1)
    assert problem in found
