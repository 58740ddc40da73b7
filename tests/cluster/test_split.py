"""The split is invisible: the cluster answers as one process does, alone or in a batch."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.client import Image, InvalidRequestError
from kvrelay.core.cache_layout import BLOCK_SIZE
from kvrelay.engine.capacity import whole_layout
from tests.support.pictures import encoded, noise

CHUNK = 256


def outcome(answer):
    counts = [answer["stats"][name] for name in ("prompt_tokens", "generated_tokens", "start_pos")]
    return answer["text"], answer["token_ids"], answer["finish_reason"], answer["seed"], counts


@pytest.fixture
def both(cluster, bundle, cli):
    """The answer of `kvrelay generate`, once it has been held to that of `kvrelay run`."""

    def ask(*arguments):
        split = cli("generate", *arguments, "--target", cluster.gateway.address)
        assert outcome(split) == outcome(cli("run", bundle.path, *arguments))
        return split

    return ask


@pytest.mark.parametrize("temperature", [0, 0.9])
@pytest.mark.parametrize("images", [0, 2])
def test_the_cluster_gives_the_tokens_of_run(both, tmp_path, temperature, images):
    flags = ["--temperature", temperature, "--seed", 7, "--max-tokens", 80, "--ignore-eos"]
    for index in range(images):
        (tmp_path / f"{index}.png").write_bytes(encoded(noise(70, 40, seed=index)))
        flags += ["--image", tmp_path / f"{index}.png"]

    answer = both(f"{temperature} is the number. What is in this picture?", *flags)

    stats = answer["stats"]
    assert (stats["prefill_worker"], stats["decode_worker"]) == ("prefill-0", "decode-0")
    assert stats["kv_bytes"] > 0 and len(answer["token_ids"]) == 80


@pytest.mark.parametrize("count", [1, 2])
def test_the_shortest_answers(both, count):
    answer = both("Hello", "--seed", 1, "--ignore-eos", "--max-tokens", count)

    assert (len(answer["token_ids"]), answer["finish_reason"]) == (count, "length")


def test_eos_as_the_first_token(both, client):
    eos = client.model_info().eos_token_ids[0]

    answer = both("Hello", "--seed", 1, "--logit-bias", f"{eos}=100")

    assert (answer["text"], answer["token_ids"], answer["finish_reason"]) == ("", [eos], "stop")


def test_a_character_and_a_stop_string_across_the_first_two_tokens(both):
    flags = ["Hello", "--seed", 1, "--choice", "ñ😀 and more"]  # the tokenizer has only their bytes

    assert both(*flags)["text"] == "ñ😀 and more"
    stopped = both(*flags, "--stop", "ñ")
    assert (stopped["text"], len(stopped["token_ids"])) == ("", 2)


def test_a_request_among_eight_others_gives_its_own_tokens(client):
    def ask(index, salt):
        return client.generate(
            "Once upon a time " * (1 + index * 9),
            images=[encoded(noise(50, 50, seed=index))] * (index % 3 == 0),
            temperature=index % 2,
            seed=index,
            max_tokens=60,
            ignore_eos=True,
            cache_salt=salt,
        ).token_ids

    alone = [ask(index, "alone") for index in range(9)]
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(ask, range(9), ["together"] * 9)) == alone


def test_the_decode_worker_computes_none_of_a_cold_prompt(cluster, bundle):
    def computed():
        return [worker.metric("kvrelay_computed_positions_total") for worker in cluster.workers]

    prefill, decode = computed()
    stats = cluster.client.generate(range(20, 320), max_tokens=5, cache_salt="cold").stats

    assert computed() == [prefill + 300, decode]
    assert stats.kv_bytes == 300 * whole_layout(bundle).position_bytes


def test_prompt_lengths_around_a_block_a_chunk_and_the_context(cluster, bundle):
    """Each is held to a gateway with no prefill worker, whose decode worker computes it all."""
    context = bundle.config.text.context
    edges = [edge + step for edge in (BLOCK_SIZE, CHUNK) for step in (-1, 0, 1)]
    with cluster.extra_gateway(workers=cluster.decode) as (_, colocated):
        for length in 1, *edges, context - 2, context - 1:
            prompt = [100 + at * 7 % 300 for at in range(length)]
            options = {"seed": 3, "max_tokens": 6, "ignore_eos": True}
            split = cluster.client.generate(prompt, cache_salt=f"split {length}", **options)
            whole = colocated.generate(prompt, cache_salt=f"whole {length}", **options)

            assert split.token_ids == whole.token_ids
            assert (len(split.token_ids), split.finish_reason) == (
                min(6, context - length),
                "length",
            )
            assert split.stats.prompt_tokens == split.stats.start_pos == length
            assert (whole.stats.prefill_worker, whole.stats.kv_bytes) == ("decode-0", 0)

    for length in context, context + 1:
        with pytest.raises(InvalidRequestError, match=f"{length} tokens.*context of {context}"):
            cluster.client.generate([100] * length)


@pytest.mark.slow
def test_three_8_mb_photos_cross_every_hop(client):
    photos = [encoded(noise(3000, 2400, seed), "JPEG", quality=96) for seed in range(3)]
    assert all(len(photo) > 8_000_000 for photo in photos)

    answer = client.generate("Compare them", images=photos, max_tokens=2, ignore_eos=True)

    assert (answer.stats.prefill_worker, len(answer.token_ids)) == ("prefill-0", 2)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (5000, 1)])
def test_odd_image_sizes_are_counted_as_the_encoder_counts_them(client, size):
    for detail in "low", "auto", "high":
        image = Image(encoded(noise(*size)), detail)
        answer = client.generate("Look", images=image, max_tokens=1)
        assert answer.stats.start_pos == len(client.tokenize("Look", images=image))
