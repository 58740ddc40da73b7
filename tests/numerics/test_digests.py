"""Every family computes the recorded bits, whichever instructions and libraries it is given."""

import json
import os
from functools import partial

import pytest

from kvrelay.backends.base import ROUNDING
from kvrelay.kernels.isa import ISA
from tests.numerics.bundles import CASES
from tests.numerics.conftest import RECORDED
from tests.numerics.digests import digest_of
from tests.support.cpus import CPUS, IS_X86, run_on

QUICK = ("smolvlm-int8", "gpt_oss-int4", "bert_dense-encoder")
on_x86 = pytest.mark.skipif(not IS_X86, reason="it compiles for x86")


@pytest.mark.skipif("KVRELAY_RECORD" not in os.environ, reason="only on request")
def test_record(case_of):
    """Users' receipts name an arithmetic, so under one name a recorded result must never change."""
    name, found = f"kernels-{ROUNDING}", {case: digest_of(**case_of(case)) for case in CASES}
    for case, digests in json.loads(RECORDED.read_bytes()).get(name, {}).items():
        same_weights = digests.split()[0] == found.get(case, "gone").split()[0]
        assert not same_weights or digests == found[case], f"{case} changed, so raise ROUNDING"
    RECORDED.write_text(json.dumps({name: found}, indent=1) + "\n")


@pytest.mark.parametrize(
    "case", [pytest.param(it, marks=[pytest.mark.slow] * (it not in QUICK)) for it in CASES]
)
def test_this_host_gives_the_recorded_bits(case_of, recorded, case):
    assert digest_of(**case_of(case)) == recorded[case]


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512", "alderlake"])
def test_another_cpu_gives_them(assert_recorded, scratch, cpu):
    """On Haswell the libraries are held to AVX2 as well."""
    run = partial(run_on, cpu, scratch, libraries="avx2" if cpu == "haswell" else None)
    assert_recorded(run, CASES, CPUS[cpu].instruction_set)


@pytest.mark.emulated
@on_x86
@pytest.mark.parametrize("cpu", ["icelake-server", "portable"])
def test_the_remaining_instruction_sets_give_them(assert_recorded, scratch, cpu):
    assert_recorded(partial(run_on, cpu, scratch), CASES, CPUS[cpu].instruction_set)


@pytest.mark.slow
@on_x86
def test_libraries_without_avx_give_them(assert_recorded, scratch):
    """So that torch, NumPy, libm and XNNPACK take other code even on a host that has only AVX2."""
    assert_recorded(partial(run_on, None, scratch, libraries="sse4"), CASES, ISA.name)
