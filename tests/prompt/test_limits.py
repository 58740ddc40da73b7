"""Inputs at ten times each limit are refused before the work that the limit guards."""

import json
import re
import subprocess
import sys

import pytest

from tests.prompt.oversized import CASES


@pytest.fixture(scope="module")
def report(kit_of, pytestconfig):
    command = [sys.executable, "-m", "tests.prompt.oversized", str(kit_of("smolvlm").folder)]
    output = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout)


@pytest.mark.parametrize("name", CASES)
def test_refused_with_the_limit_named_and_little_work(report, name):
    case = report["cases"][name]
    assert re.search(r"limit (on a side )?is \d+|context of 2048|from 0 to 20", case["refusal"])
    assert len(case["refusal"]) < 200
    assert case.get("encode_run", 0) <= 20_000  # characters
    assert "tiles" not in case
    assert "LLTokenizer" not in case


def test_prompting_loads_no_model_code(report):
    assert "llguidance" in report["modules"]
    assert not {"torch", "transformers", "numba", "executorch"} & set(report["modules"])
