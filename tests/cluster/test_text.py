"""Text in and out, through the gateway's socket."""

import math

import grpc
import pytest
import transformers

from kvrelay.client import Image, InvalidRequestError, Message
from kvrelay.v1 import inference_pb2 as pb
from tests.support.pictures import encoded, noise


@pytest.fixture(scope="module")
def processor(model_of):
    return transformers.AutoProcessor.from_pretrained(model_of("smolvlm"))


def send_bytes(cluster, request):
    """For requests that no well-behaved client would build. Returns the error."""
    with grpc.insecure_channel(cluster.gateway.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_stream("/kvrelay.v1.InferenceService/Generate")
        with pytest.raises(grpc.RpcError) as caught:
            list(call(request))
    return caught.value


@pytest.mark.parametrize(
    "text", ["你好，世界", "a 👩‍👩‍👧 b 🇳🇴", "def f():\n\tif x:\n        return  1 ."]
)
def test_deltas_are_whole_characters_that_join_to_the_one_shot_decoding(client, processor, text):
    with client.stream("Say it", choices=[text], seed=3) as stream:
        deltas = list(stream)

    token_ids = [token for delta in deltas for token in delta.token_ids]
    one_shot = processor.tokenizer.decode(token_ids, skip_special_tokens=True)
    assert "".join(delta.text for delta in deltas) == one_shot == text
    assert len(deltas) > 5


@pytest.mark.parametrize(("stop", "text"), [("wo th", "one t"), ("three!", "one two three")])
def test_stop_strings(client, stop, text):
    answer = client.generate("Count", choices=["one two three"], stop=stop, seed=0)

    assert (answer.text, answer.finish_reason) == (text, "stop")
    assert answer.stats.generated_tokens == len(answer.token_ids)


def test_tokens_end_at_the_one_that_completed_the_stop(client, processor):
    answer = client.generate("Count", choices=["one two three four five"], stop="wo", seed=0)

    assert "wo" in processor.tokenizer.decode(answer.token_ids)
    assert "wo" not in processor.tokenizer.decode(answer.token_ids[:-1])


def test_prompts_have_the_token_ids_of_transformers(client, processor):
    def reference(*content, images=None):
        messages = [{"role": "user", "content": list(content)}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return tuple(processor(text=text, images=images)["input_ids"][0])

    question, picture = {"type": "text", "text": "What is it?"}, encoded(noise(90, 50))
    with_image = reference({"type": "image"}, question, images=[noise(90, 50)])

    assert client.tokenize("What is it?") == reference(question)
    assert client.tokenize("What is it?", images=Image(picture, "high")) == with_image
    assert client.tokenize("Once  upon", raw=True) == tuple(
        processor.tokenizer.encode("Once  upon")
    )
    answer = client.generate("What is it?", images=Image(picture, "high"), max_tokens=1)
    assert answer.stats.prompt_tokens == answer.stats.start_pos == len(with_image)


def test_a_string_and_a_list_of_parts_are_the_same_in_every_role(client, processor):
    turns = [("system", "Be brief"), ("user", "A cat"), ("assistant", "A dog"), ("user", "A fox")]

    as_strings = client.tokenize([Message(role, text) for role, text in turns])

    assert client.tokenize([Message(r, [text[:3], text[3:]]) for r, text in turns]) == as_strings
    assert all(text in processor.tokenizer.decode(as_strings) for _, text in turns)


@pytest.mark.parametrize("name", ["<image>", "<|im_end|>", "<end_of_utterance>"])
def test_a_special_token_typed_in_a_message_stays_text(client, processor, name):
    special = processor.tokenizer.convert_tokens_to_ids(name)

    typed = client.tokenize(f"a {name} b")

    assert typed.count(special) == client.tokenize("a b").count(special)
    assert f"a {name} b" in processor.tokenizer.decode(typed)
    assert client.generate(f"a {name} b", max_tokens=1).stats.prompt_tokens == len(typed)


def test_zero_is_not_the_same_as_omitted(client):
    def ask(**options):
        return client.generate("Tell me a story", max_tokens=30, ignore_eos=True, **options)

    fresh, again = ask(), ask()
    assert fresh.seed != again.seed and fresh.token_ids != again.token_ids
    assert ask(seed=fresh.seed).token_ids == fresh.token_ids
    assert ask(seed=0).seed == 0 and ask(seed=0).token_ids == ask(seed=0).token_ids
    assert ask(temperature=0).token_ids == ask(temperature=0).token_ids != ask(seed=0).token_ids


def test_extreme_sampling_settings_work(client):
    def tokens(**options):
        return client.generate("Hi", max_tokens=12, ignore_eos=True, seed=4, **options).token_ids

    assert tokens(temperature=1e-40) == tokens(top_p=1e-9) == tokens(temperature=0)
    assert tokens(top_p=1) == tokens(top_k=2**32 - 1) == tokens()


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({}, "no prompt"),
        ({"text": ""}, "empty"),
        ({"chat": {}}, "no messages"),
        ({"token_ids": {"ids": [1, 99999]}}, "99999"),
        ({"text": "a", "sampling": {"temperature": math.nan}}, "temperature"),
        ({"text": "a", "sampling": {"temperature": -1}}, "temperature"),
        ({"text": "a", "max_tokens": 0}, "max_tokens"),
        ({"text": "a", "constraint": {"regex": "(" * 100_000}}, "regex"),
        ({"text": "a", "stop": ["é" * 100_000]}, "stop"),
        ({"text": "a", "constraint": {"json_schema": "{" + "x" * 99_000}}, "schema"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_in_a_short_message(cluster, request_, cause):
    error = send_bytes(cluster, pb.GenerateRequest(**request_).SerializeToString())

    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert len(error.details()) < 750
    assert cause in error.details().lower()


def test_half_a_surrogate_pair_is_refused(cluster):
    error = send_bytes(cluster, b"\x0a\x03" + "\ud83d".encode(errors="surrogatepass"))

    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "UTF-8" in error.details()


def test_an_option_from_a_later_release_is_refused(cluster):
    error = send_bytes(cluster, pb.GenerateRequest(text="a").SerializeToString() + b"\xa0\x06\x01")

    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "field number 100" in error.details()


def test_a_prompt_with_a_bom_and_crlf_is_the_same_as_a_clean_one(cluster, cli):
    flags = ["generate", "-", "--target", cluster.gateway.address, "--seed", 1, "--max-tokens", 9]

    marked, clean = cli(*flags, stdin=b"\xef\xbb\xbfa\r\nb\r\n"), cli(*flags, stdin=b"a\nb\n")

    assert marked["token_ids"] == clean["token_ids"]
    assert marked["stats"]["prompt_tokens"] == clean["stats"]["prompt_tokens"]


def test_a_stream_is_unchanged_by_bad_requests_beside_it(client):
    options = {"seed": 2, "max_tokens": 300, "ignore_eos": True}
    alone = client.generate("Go on", **options)
    jpeg = encoded(noise(400, 400), "JPEG")

    with client.stream("Go on", **options) as stream:
        next(stream)
        for data in jpeg[: len(jpeg) // 2], b"", b"<html></html>", b"<svg/>":
            with pytest.raises(InvalidRequestError, match="image 2"):
                client.generate("Hi", images=[jpeg, data])
        list(stream)

    assert (stream.answer.token_ids, stream.answer.stats.migrations) == (alone.token_ids, 0)
