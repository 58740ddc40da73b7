"""The official openai package and the gRPC clients get the same answers from a real cluster."""

import base64
import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay.client import AsyncClient, Image
from tests.support import pictures

# The SDK marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
OPTIONS = {
    "greedy": {"temperature": 0},
    "sampled": {"top_k": 40, "top_p": 0.9, "min_p": 0.01},
    "penalties": {"repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1},
    "bias": {"logit_bias": {70: 6, 71: 6}},
    "stop": {"regex": "one two three", "stop": "wo th"},
    "choices": {"choices": ["日本語", "👩‍👩‍👧"]},
    "ignore_eos": {"ignore_eos": True},
    "stop tokens": {"stop_token_ids": [70], "logit_bias": {70: 100}, "min_tokens": 3},
    "window": {"repetition_penalty": 3, "penalty_window": 2, "cache_prompt": False},
}


def outcome(answer):
    stats = answer.stats
    return answer.text, answer.finish_reason, stats.prompt_tokens, stats.generated_tokens


def outcomes(create, text_of, **request):
    """What the SDK gives without streaming, and with."""
    whole = create(model="any", **request)
    *chunks, last = create(
        model="any", **request, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.finish_reason for choice in choices[:-1]] == [None] * (len(choices) - 1)
    assert last.choices == []
    return [
        ("".join(map(text_of, each)), each[-1].finish_reason, u.prompt_tokens, u.completion_tokens)
        for each, u in [(whole.choices, whole.usage), (choices, last.usage)]
    ]


def chat_text(choice):
    return (getattr(choice, "message", None) or choice.delta).content or ""


def about(*files, detail="auto"):
    urls = [f"data:image/gif;base64,{base64.b64encode(file).decode()}" for file in files]
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": detail}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.mark.parametrize("case", OPTIONS)
def test_chat(cluster, sdk, case):
    options = {"seed": 5, "max_tokens": 24, **OPTIONS[case]}
    expected = outcome(cluster.client.generate("Hello", **options))
    got = outcomes(sdk.chat.completions.create, chat_text, messages=HELLO, extra_body=options)
    assert got == [expected, expected]
    if case == "stop":
        assert expected[:2] == ("one t", "stop")


@pytest.mark.parametrize("prompt", ["Once upon", [70, 71, 72]])
def test_completions(cluster, sdk, prompt):
    expected = outcome(cluster.client.generate(prompt, raw=True, seed=0, max_tokens=16))
    got = outcomes(sdk.completions.create, lambda choice: choice.text, prompt=prompt, seed=0)
    assert got == [expected, expected]


@pytest.mark.parametrize("detail", ["low", "auto", "high"])
def test_images(cluster, sdk, detail):
    files = [pictures.encoded(pictures.quadrants()), pictures.encoded(pictures.noise(40, 90))]
    options = {"seed": 2, "max_tokens": 8}
    images = [Image(file, detail) for file in files]
    expected = outcome(cluster.client.generate("What?", images=images, **options))
    messages = about(*files, detail=detail)
    got = outcomes(sdk.chat.completions.create, chat_text, messages=messages, **options)
    assert got == [expected, expected]


@pytest.mark.slow
def test_three_8_mb_photos(cluster, sdk):
    files = [pictures.encoded(pictures.noise(1700, 1600, seed), "BMP") for seed in range(3)]
    assert min(map(len, files)) > 8_000_000
    options = {"seed": 2, "max_tokens": 4}
    expected = cluster.client.generate("What?", images=files, **options)
    reply = sdk.chat.completions.create(model="any", messages=about(*files), **options)
    assert reply.choices[0].message.content == expected.text


def test_n_answers_are_the_choices_of_one_seed(cluster, sdk):
    request = {"model": "any", "messages": HELLO, "n": 3, "max_tokens": 12}
    reply = sdk.chat.completions.create(**request)
    expected = [
        cluster.client.generate("Hello", seed=reply.seed, choice_index=index, max_tokens=12)
        for index in range(3)
    ]
    with sdk.chat.completions.stream(**request, seed=reply.seed) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [answer.text for answer in expected]
    assert list(map(chat_text, reply.choices)) == list(map(chat_text, streamed.choices)) == texts
    assert len(set(texts)) == 3
    assert reply.usage.prompt_tokens == expected[0].stats.prompt_tokens
    assert reply.usage.completion_tokens == sum(len(answer.token_ids) for answer in expected)


def test_logprobs(cluster, sdk):
    options = {"seed": 3, "max_tokens": 10}
    expected = cluster.client.generate("Hello", logprobs=3, **options).logprobs
    request = {"model": "any", "messages": HELLO, "logprobs": True, "top_logprobs": 3, **options}
    whole = sdk.chat.completions.create(**request).choices[0].logprobs.content
    choices = [chunk.choices[0] for chunk in sdk.chat.completions.create(**request, stream=True)]
    assert [entry for c in choices if c.logprobs for entry in c.logprobs.content] == whole
    for entry, position in zip(whole, expected, strict=True):
        pairs = zip([entry, *entry.top_logprobs], [position.chosen, *position.top], strict=True)
        for got, token in pairs:
            assert (bytes(got.bytes), got.logprob) == (token.piece, pytest.approx(token.logprob))


def test_completion_logprobs_locate_their_tokens(sdk):
    shape = {"regex": "[a-z ]{30}"}
    reply = sdk.completions.create(model="any", prompt="a", seed=1, logprobs=2, extra_body=shape)
    text, logprobs = reply.choices[0].text, reply.choices[0].logprobs
    assert "".join(logprobs.tokens).startswith(text)
    offsets = itertools.accumulate(map(len, logprobs.tokens[:-1]), initial=0)
    assert logprobs.text_offset == list(offsets)
    chosen = [top[token] for token, top in zip(logprobs.tokens, logprobs.top_logprobs, strict=True)]
    assert chosen == logprobs.token_logprobs


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_the_sdk_parses_a_structured_answer(sdk):
    class Verdict(pydantic.BaseModel):
        animal: Literal["cat", "dog"]
        sure: bool

    reply = sdk.chat.completions.parse(model="any", messages=HELLO, response_format=Verdict, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    follow_up = [*HELLO, reply.choices[0].message, *HELLO]
    again = sdk.chat.completions.create(model="any", messages=follow_up, max_tokens=1)
    assert again.usage.prompt_tokens > 2 * reply.usage.prompt_tokens


def test_cached_tokens_are_reported_within_one_salt(sdk):
    def cached(salt):
        request = {"prompt": list(range(100, 300)), "extra_body": {"cache_salt": salt}}
        usage = sdk.completions.create(model="any", max_tokens=1, **request).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 192, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_refusals_come_as_400_before_any_answer(sdk, stream):
    jpeg = pictures.encoded(pictures.noise(200, 200), "JPEG")
    for request, named in [
        ({"messages": []}, "message"),
        ({"messages": about(jpeg, jpeg[: len(jpeg) // 2])}, "image 2"),
        ({"messages": about(b"<html>")}, "image 1"),
        ({"messages": [{"role": "user", "content": "z " * 5000}]}, "2048"),
        ({"messages": HELLO, "max_tokens": 0}, "max_tokens"),
        ({"messages": HELLO, "logit_bias": {"99999": 1}}, "99999"),
        ({"messages": HELLO, "logprobs": True, "top_logprobs": -1}, "logprobs"),
        ({"messages": HELLO, "extra_body": {"regex": "("}}, "regex"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            sdk.chat.completions.create(model="any", stream=stream, **request)
        assert named in caught.value.body["message"]


async def test_the_asyncio_client_and_the_command_agree_with_the_blocking_client(cluster):
    blocking, target = cluster.client, ["--target", cluster.gateway.address, "--json"]
    expected = blocking.generate("Hello", seed=4, max_tokens=8)
    async with AsyncClient(cluster.gateway.address) as client:
        assert outcome(await client.generate("Hello", seed=4, max_tokens=8)) == outcome(expected)
        assert await client.tokenize("Hello") == blocking.tokenize("Hello")
        assert await client.model_info() == blocking.model_info()
        assert [worker.pid for worker in await client.status()] == [w.pid for w in cluster.workers]

    flags = ["generate", "Hello", "--seed", "4", "--max-tokens", "8", *target]
    printed = json.loads(CliRunner().invoke(app, flags).stdout)
    stats = printed.pop("stats")
    assert printed == {
        "text": expected.text,
        "token_ids": list(expected.token_ids),
        "finish_reason": expected.finish_reason,
        "seed": 4,
    }
    assert {name for name in stats if not name.endswith("_ms")} == {
        *("prompt_tokens", "generated_tokens", "cached_tokens", "start_pos", "kv_bytes"),
        *("prefill_worker", "decode_worker", "migrations", "resumes", "reasoning_tokens"),
        *("drafted_tokens", "accepted_tokens"),
        *("accepted_prediction_tokens", "rejected_prediction_tokens"),
    }
    workers = json.loads(CliRunner().invoke(app, ["status", *target]).stdout)["workers"]
    assert [(row["role"], row["address"], row["pid"], row["state"]) for row in workers] == [
        (worker.role, worker.address, worker.pid, "ready") for worker in cluster.workers
    ]
    assert {"active_requests", "kv_blocks_in_use"} <= workers[0].keys()
