"""The split and a killed worker change no token, for each kind of cache and of kernels.

tests/families/test_guarantees.py checks the same for every family, without processes.
"""

import subprocess

import pytest

from kvrelay.backends.executorch import runs_packed
from kvrelay.core.bundle import PACKED_WEIGHTS, Bundle
from kvrelay.kernels import cpu
from tests.families.baseline import Baseline
from tests.support.cluster import KVRELAY, PATIENT, Cluster, Service
from tests.support.pictures import encoded, noise

pytestmark = pytest.mark.slow

FAMILY_OF_CACHE = {
    "full": "qwen3_vl",
    "window": "gemma4",
    "recurrent": "qwen3_5",
    "cross": "mllama",
}


def assert_same_tokens_on_a_cluster(bundle, folder):
    """Returns the `numerics` that the workers reported."""
    baseline = Baseline(bundle, long_tokens=700)  # so long that it cannot end before the kill
    with Cluster(bundle.path, folder).start(decode=2, gateway_flags=PATIENT) as cluster:
        numerics = {row.numerics for row in cluster.client.status()}
        baseline.assert_relayed(cluster.client.generate(**baseline.short_request))
        baseline.assert_moved(cluster.interrupt(Service.kill, **baseline.long_request)[0])
    return numerics


@pytest.mark.parametrize("cache", FAMILY_OF_CACHE)
def test_a_kind_of_cache_is_relayed_and_survives_a_death(bundle_of, tmp_path, cache):
    assert_same_tokens_on_a_cluster(bundle_of(FAMILY_OF_CACHE[cache]), tmp_path)


def test_a_mixture_of_experts_is_relayed_and_survives_a_death(bundle_of, tmp_path):
    assert_same_tokens_on_a_cluster(bundle_of("gpt_oss"), tmp_path)


def test_int4_is_relayed_and_survives_a_death(int4_of, tmp_path):
    assert_same_tokens_on_a_cluster(int4_of("gemma4"), tmp_path)


def test_xnnpack_runs_every_piece_across_the_split_and_survives_a_death(model_of, tmp_path):
    out = tmp_path / "bundle"
    export = [*KVRELAY, "export", model_of("smolvlm"), "--kernels", "xnnpack", "--out", out]
    subprocess.run(export, check=True)
    bundle = Bundle.open(out)

    assert bundle.config.vision and bundle.fingerprint.quantization.startswith("int8")
    assert PACKED_WEIGHTS not in bundle.files
    for entry in bundle.pieces.values():
        assert (out / entry["program"]).read_bytes()[4:6] == b"ET"  # a .pte file's identifier
        assert not runs_packed(entry)
    (numerics,) = assert_same_tokens_on_a_cluster(bundle, tmp_path)
    assert "executorch" in numerics and cpu.host_type() in numerics


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_an_answer_about_two_images_survives_a_death(bundle_of, cli, tmp_path, family):
    bundle, images = bundle_of(family), [tmp_path / "a.png", tmp_path / "b.png"]
    flags = ["--seed", 5, "--max-tokens", 1000, "--ignore-eos"]
    for seed, path in enumerate(images):
        path.write_bytes(encoded(noise(70, 40, seed=seed)))
        flags += ["--image", path]
    local = cli("run", bundle.path, "Compare them", *flags)

    with Cluster(bundle.path, tmp_path).start(decode=2, gateway_flags=PATIENT) as cluster:
        answer, _ = cluster.interrupt(
            Service.kill, "Compare them", images=images, seed=5, max_tokens=1000, ignore_eos=True
        )

    assert (answer.text, list(answer.token_ids)) == (local["text"], local["token_ids"])
    assert answer.stats.migrations == 1
