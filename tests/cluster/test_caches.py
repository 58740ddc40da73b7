"""A cache changes how much is computed and sent, and never the answer."""

import itertools

from PIL import Image as Pillow

from kvrelay.client import Image
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.engine.capacity import whole_layout
from tests.support.pictures import encoded

QUESTION = "What is in this picture? " * 30  # fills several blocks after the images
OPTIONS = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 3}


def test_images_that_differ_never_share_kv(client):
    red, blue = (encoded(Pillow.new("RGB", (30, 30), colour)) for colour in ("red", "blue"))
    turns = [[red], [blue], [red], [red, blue], [blue, red], [Image(red, "high")]]
    salts = (f"cold {number}" for number in itertools.count())

    cold = [client.generate(QUESTION, images=t, cache_salt=next(salts), **OPTIONS) for t in turns]
    warm = [client.generate(QUESTION, images=t, cache_salt="shared", **OPTIONS) for t in turns]

    assert [answer.logprobs for answer in warm] == [answer.logprobs for answer in cold]
    assert len({answer.logprobs for answer in cold}) == 5
    assert not any(answer.stats.cached_tokens for answer in cold)
    assert [bool(answer.stats.cached_tokens) for answer in warm[:3]] == [False, False, True]


def test_only_the_blocks_that_the_decode_worker_lacks_are_sent(client, bundle):
    opening = [100 + at % 200 for at in range(4 * BLOCK_SIZE)]
    longer = opening + [50] * 600
    client.generate([*opening, 51], cache_salt="turns", **OPTIONS)

    warm = client.generate(longer, cache_salt="turns", **OPTIONS)

    assert warm.logprobs == client.generate(longer, cache_salt="other", **OPTIONS).logprobs
    assert (warm.stats.prefill_worker, warm.stats.cached_tokens) == ("prefill-0", len(opening))
    assert warm.stats.kv_bytes == 600 * whole_layout(bundle).position_bytes


def test_a_short_suffix_after_a_hit_stays_on_the_decode_worker(client):
    prompt = [100 + at % 200 for at in range(3 * BLOCK_SIZE + 5)]

    cold, warm = (client.generate(prompt, cache_salt="suffix", **OPTIONS) for _ in range(2))

    assert warm.logprobs == cold.logprobs
    assert (cold.stats.prefill_worker, warm.stats.prefill_worker) == ("prefill-0", "decode-0")
    assert (warm.stats.kv_bytes, warm.stats.cached_tokens) == (0, 3 * BLOCK_SIZE)
