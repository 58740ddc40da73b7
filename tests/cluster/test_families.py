"""Failover is exact for the families whose prompts and KV differ most from SmolVLM's."""

import pytest

from tests.support.cluster import PATIENT, Cluster, Service
from tests.support.pictures import encoded, noise


@pytest.mark.slow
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
