"""An answer that moves in mid-stream between workers of unlike instruction sets is unchanged."""

import pytest

from tests.families.baseline import Baseline
from tests.support.cluster import PATIENT, Cluster, Service
from tests.support.cpus import CPUS, IS_X86, compiled_for


def assert_unchanged_by_a_move(cluster, baseline, instruction_sets):
    """The cluster has its workers: one to prefill, and two to decode."""
    with cluster.start(prefill=0, decode=0, gateway_flags=PATIENT):
        rows = cluster.client.status()
        assert {row.instruction_set for row in rows} >= set(instruction_sets)
        assert len({row.instruction_set for row in rows if row.role == "decode"}) == 2
        assert len({row.numerics for row in rows}) == 1
        baseline.assert_relayed(cluster.client.generate(**baseline.short_request))
        baseline.assert_moved(cluster.interrupt(Service.kill, **baseline.long_request)[0])


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="it compiles for x86")
def test_an_answer_about_images_moves_to_another_instruction_set(bundle_of, tmp_path):
    baseline = Baseline(bundle := bundle_of("smolvlm"), long_tokens=700)
    with Cluster(bundle.path, tmp_path) as cluster:
        cluster.add_worker("prefill", env=compiled_for("haswell"))
        cluster.add_worker("decode", env=compiled_for("portable"))
        cluster.add_worker("decode")
        others = (CPUS[name].instruction_set for name in ("haswell", "portable"))
        assert_unchanged_by_a_move(cluster, baseline, others)
