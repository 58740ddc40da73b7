"""Costly images against real processes: only their own request suffers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image as Pillow

from benchmarks.bystander import inputs
from kvrelay.client import InvalidRequestError
from kvrelay.core import limits
from tests.support import profiles
from tests.support.cluster import wait_until
from tests.support.pictures import encoded, noise


@pytest.mark.slow
def test_a_jpeg_of_endless_scans_is_refused_by_one_worker_while_others_are_served(cluster):
    client, red = cluster.client, encoded(Pillow.new("RGB", (40, 40), "red"))
    migrations = cluster.gateway.metric("kvrelay_gateway_migrations_total")
    with ThreadPoolExecutor(1) as thread:
        costly = thread.submit(client.generate, "What?", images=[inputs.jpeg_of_many_scans()])
        wait_until(lambda: cluster.prefill[0].metric("kvrelay_requests_active"))

        assert client.generate("Hello", seed=1, max_tokens=4).token_ids == cluster.known
        assert client.generate("And this?", images=[red], max_tokens=1).token_ids
        assert not costly.done()
        with pytest.raises(InvalidRequestError, match=f"image 1 .* {limits.MAX_IMAGE_SECONDS} s"):
            costly.result()

    assert cluster.gateway.metric("kvrelay_gateway_migrations_total") == migrations
    assert "decoding it takes more than the limit" in cluster.gateway.log


def test_a_phones_photo_gives_the_same_tokens_split_and_colocated(cluster):
    profile = profiles.rgb_profile(profiles.DISPLAY_P3, 2.2)
    photo = encoded(noise(1008, 756).resize((4032, 3024)), "JPEG", icc_profile=profile)
    assert len(photo) > limits.MIB
    options = {"images": [photo], "seed": 1, "max_tokens": 8, "logprobs": 1}
    split = cluster.client.generate("What?", cache_salt="a", **options)
    with cluster.extra_gateway(workers=cluster.decode) as (_, client):
        colocated = client.generate("What?", cache_salt="b", **options)
    assert (split.stats.prefill_worker, colocated.stats.prefill_worker) == ("prefill-0", "decode-0")
    assert (split.token_ids, split.logprobs) == (colocated.token_ids, colocated.logprobs)
