"""A short `make chaos`, and that its verdict catches each kind of failure."""

from collections import Counter
from dataclasses import replace

import pytest

from kvrelay.client import Answer, Stats, UnavailableError
from kvrelay.core.limits import MIB
from tests.chaos.experiment import run_chaos
from tests.chaos.faults import CYCLE, REQUESTS_PER_FAULT, Fault
from tests.chaos.report import EFFECTS, Report

ANSWER = Answer("ab", (1, 2), "length", 7, Stats(3, 2))
GOOD = Report(
    requests=[],
    calm=[ANSWER],
    disturbed=[replace(ANSWER, stats=Stats(3, 2, migrations=1))],
    faults=[
        Fault("decode", "kill", Counter(migrations=2)),
        Fault("prefill", "kill", Counter(prompts_moved=1)),
    ],
    blocks_in_use=0,
    leases=0,
    memory={"decode-0": (400 * MIB, 402 * MIB)},
)


@pytest.mark.slow
def test_answers_survive_every_harm_to_every_role(bundle_of, tmp_path):
    report = run_chaos(bundle_of("smolvlm"), tmp_path, len(set(CYCLE)) * REQUESTS_PER_FAULT)

    assert report.problems(**dict.fromkeys(EFFECTS, 1) | {"migrations": 2}) == [], str(report)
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
        (
            {"faults": [Fault("prefill", "kill", Counter(migrations=1, prompts_moved=1))]},
            "1 mid-answer migrations",
        ),
        (
            {"faults": [Fault("decode", "kill", Counter(migrations=2, prompts_moved=5))]},
            "0 interrupted handoffs",
        ),
        ({"blocks_in_use": 3}, "3 KV blocks"),
        ({"leases": 2}, "2 leases"),
        ({"disturbed": [replace(ANSWER, reasoning="x")]}, "changed"),
        ({"memory": {"decode-0": (400 * MIB, 430 * MIB)}}, "grew by 30 MiB"),
    ],
)
def test_a_bad_run_is_named(change, problem):
    (found,) = replace(GOOD, **change).problems(migrations=2, handoffs=1)
    assert problem in found
