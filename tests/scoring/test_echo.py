"""`echo` on /v1/completions."""

import itertools
import json
import unicodedata

import openai
import pytest

from kvrelay.core import limits
from kvrelay.gateway.http.echo import cut_by_tokens
from kvrelay.prompt.prompter import Prompter
from tests.support.reference import load_reference, reference_logits
from tests.workers.fleet import text

PATH = "/v1/completions"
PROMPT = "Hello wörld, 日本 and the rest"
PLAIN = {"seed": 1, "ignore_eos": True}


async def test_a_batch_as_lm_evaluation_harness_sends_it(stack, model_of):
    await stack.start(prefill=1)
    prompts = [list(text(5 + 9 * seed, seed)) for seed in range(10)]
    options = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    body = await stack.post(PATH, model="any", prompt=prompts, **options)

    reference = load_reference(model_of("llama"))
    for ids, choice in zip(prompts, body["choices"], strict=True):
        rows = reference_logits(reference, ids).log_softmax(-1)
        expected = [
            float(rows[at, token]) for at, token in enumerate([*ids[1:], rows[-1].argmax()])
        ]
        first, *scores = choice["logprobs"]["token_logprobs"]
        none, *tops = choice["logprobs"]["top_logprobs"]
        assert (first, none) == (None, None)
        assert scores == pytest.approx(expected, abs=0.02)
        best = [max(top.values()) for top in tops]
        assert best == pytest.approx(rows.max(-1).values.tolist(), abs=0.02)
    assert body["usage"]["prompt_tokens"] == sum(map(len, prompts))
    assert stack.decode[0].status.prompt_positions == sum(map(len, prompts))


# Llama 2's tokenizer adds BOS and a space, which the prompt does not hold.
@pytest.mark.parametrize("family", ["llama", "llama2"])
async def test_the_text_is_the_prompt_and_the_answer_and_offsets_point_into_it(stack, family):
    await stack.start(family)
    (plain,) = (await stack.post(PATH, prompt=PROMPT, logprobs=0, **PLAIN))["choices"]
    (echo,) = (await stack.post(PATH, prompt=PROMPT, logprobs=0, echo=True, **PLAIN))["choices"]
    assert echo["text"] == PROMPT + plain["text"]

    count = len((await stack.post("/tokenize", prompt=PROMPT))["tokens"])
    tokens, offsets = echo["logprobs"]["tokens"], echo["logprobs"]["text_offset"]
    assert tokens[count:] == plain["logprobs"]["tokens"]
    assert offsets[count:] == [len(PROMPT) + at for at in plain["logprobs"]["text_offset"]]
    stretches = [PROMPT[start:stop] for start, stop in itertools.pairwise(offsets[: count + 1])]
    assert "".join(stretches) == PROMPT
    for token, stretch in list(zip(tokens, stretches, strict=False))[2:]:
        assert token == stretch or token.startswith("bytes:")


def test_a_prompt_that_the_tokenizer_normalized_is_still_cut_at_its_tokens(bundle_of):
    tokenizer = Prompter.from_bundle(bundle_of("llama", "eager")).tokenizer
    composed = "한글" * 10 + " and the rest"
    given = unicodedata.normalize("NFD", composed).encode()
    ids, last = tokenizer.encode(composed), tokenizer.encode(" the rest")
    shares = list(cut_by_tokens(tokenizer, given, ids))
    assert (len(shares), b"".join(shares)) == (len(ids), given)
    assert shares[-len(last) :] == list(map(tokenizer.token_bytes, last))


async def test_a_stream_holds_what_the_whole_response_does(stack):
    await stack.start(backend="executorch")
    for max_tokens, logprobs in itertools.product((0, 5), (None, 2)):
        options = {"prompt": [PROMPT, list(text(70))], "n": 2, "max_tokens": max_tokens}
        options |= {"echo": True, "logprobs": logprobs, **PLAIN}
        whole = await stack.post(PATH, **options)
        response = await stack.http.post(PATH, json=options | {"stream": True})
        *events, done = response.text.removesuffix("\n\n").split("\n\n")
        assert done == "data: [DONE]"
        pieces = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
        for choice in whole["choices"]:
            own = [piece for piece in pieces if piece["index"] == choice["index"]]
            assert "".join(piece["text"] for piece in own) == choice["text"]
            assert own[-1]["finish_reason"] == choice["finish_reason"] == "length"
            assert (choice["logprobs"] is None) == (logprobs is None)
            for name, values in (choice["logprobs"] or {}).items():
                assert [v for p in own if p["logprobs"] for v in p["logprobs"][name]] == values
        assert whole["usage"]["completion_tokens"] == 4 * max_tokens
        assert whole["choices"][0]["text"].startswith(PROMPT)


async def test_the_sdk_reads_a_prompt_of_token_ids_with_no_answer(stack):
    await stack.start("llama2")
    ids = (await stack.post("/tokenize", prompt="Hello there"))["tokens"]
    sdk = openai.AsyncOpenAI(
        base_url=f"{stack.http.base_url}/v1", api_key="unused", http_client=stack.http
    )
    answer = await sdk.completions.create(
        model="a", prompt=ids, echo=True, max_tokens=0, logprobs=0
    )
    (choice,) = answer.choices
    assert choice.text == "<s> Hello there"
    assert len(choice.logprobs.token_logprobs) == answer.usage.total_tokens == len(ids)
    assert stack.decode[0].status.generated_tokens == 0


async def test_without_logprobs_the_prefill_worker_computes_the_prompt(stack):
    await stack.start(prefill=1)
    await stack.post(PATH, prompt=list(text(100)), echo=True, max_tokens=1)
    assert [node.status.prompt_positions for node in (*stack.prefill, *stack.decode)] == [100, 0]


async def test_refusals(stack, monkeypatch):
    await stack.start()
    monkeypatch.setattr(limits, "MAX_PROMPT_LOGPROBS", 100)
    scored = {"prompt": [list(text(14))] * 2, "echo": True, "logprobs": 1}
    await stack.post(PATH, **scored)
    assert "104 log probabilities; the limit is 100" in await stack.refusal(PATH, **scored, n=2)
    assert "max_tokens must be at least 1" in await stack.refusal(PATH, prompt="a", max_tokens=0)
    assert "max_tokens" in await stack.refusal(PATH, prompt="a", echo=True, max_tokens=-2)
