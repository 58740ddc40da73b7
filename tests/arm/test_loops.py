"""The ARM kernels' inner loops use the instructions that they are meant to, and little else."""

import json
import subprocess
import sys

import pytest

# For the tallest tile: its instruction on each core, and the least products for an instruction.
EXPECTED = {
    "matmul int8": ("udot", "usmmla", 10),
    "matmul int4": ("udot", "usmmla", 6),
    "attention QK": ("udot", "usdot", 10),
    "attention PV": ("sdot", "sudot", 10),
}


@pytest.mark.slow
@pytest.mark.parametrize(("index", "core"), list(enumerate(["neoverse-n1", "neoverse-v1"])))
def test_the_inner_loops_multiply_in_registers(index, core):
    lines = subprocess.check_output([sys.executable, "-m", "tests.arm.loops", core]).splitlines()
    loops = {each["loop"].partition(",")[0]: each for each in map(json.loads, lines)}
    for name, (*instructions, least) in EXPECTED.items():
        loop = loops[name]
        assert instructions[index] in loop and not loop["spills"], loop
        assert loop["products an instruction"] >= least, loop
    assert loops["delta rule"]["fmla"] == 24 and "smlal" in loops["two-way attention QK"]
