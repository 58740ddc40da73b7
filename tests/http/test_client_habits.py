"""What real clients send, from the openai package and the gRPC client to a real cluster."""

import openai
import pytest

from kvrelay.client import Image, InvalidRequestError, Message
from kvrelay.core import limits
from tests.support import pictures

# The SDK marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]


def ask(sdk, messages=HELLO, **fields):
    return sdk.chat.completions.create(model="any", messages=messages, extra_body=fields)


def test_an_empty_turn_has_the_tokens_of_an_empty_text(cluster, sdk):
    reply = ask(sdk, [*HELLO, {"role": "assistant", "content": None}, *HELLO], max_tokens=1)
    turns = [Message("user", "Hello"), Message("assistant", ""), Message("user", "Hello")]
    assert reply.usage.prompt_tokens == len(cluster.client.tokenize(turns))


def test_a_top_p_of_zero_is_greedy(cluster, sdk):
    greedy = cluster.client.generate("Hello", temperature=0, max_tokens=8).text
    assert cluster.client.generate("Hello", top_p=0, max_tokens=8).text == greedy
    assert ask(sdk, top_p=0, max_tokens=8.0).choices[0].message.content == greedy


def test_a_continued_message_is_answered_as_its_raw_text_would_be(cluster, sdk):
    options = {"seed": 3, "max_tokens": 8}
    text = "<|im_start|>User: Hello<end_of_utterance>\nAssistant: It is"
    expected = cluster.client.generate(text, raw=True, **options)
    options["continue_final_message"] = True
    turns = [Message("user", "Hello"), Message("assistant", "It is")]
    assert cluster.client.generate(turns, **options).token_ids == expected.token_ids
    reply = ask(sdk, [*HELLO, {"role": "assistant", "content": "It is"}], **options)
    assert reply.choices[0].message.content == expected.text


def test_a_stop_token_ends_the_answer_and_is_left_out_of_its_text(cluster):
    options = {"seed": 1, "ignore_eos": True}
    before = cluster.client.generate("Hello", max_tokens=3, logit_bias={70: -100}, **options)
    answer = cluster.client.generate(
        "Hello", stop_token_ids=[70], logit_bias={70: 100}, min_tokens=3, **options
    )
    assert answer.token_ids == (*before.token_ids, 70)
    assert (answer.text, answer.finish_reason) == (before.text, "stop")


def test_min_tokens_holds_back_the_end_of_the_answer_but_not_of_a_constraint(cluster):
    (eos,) = cluster.client.model_info().eos_token_ids

    def tokens(**options):
        return cluster.client.generate("Hello", seed=1, logit_bias={eos: 100}, **options).token_ids

    assert tokens() == (eos,)
    assert tokens(min_tokens=5).index(eos) == tokens(min_tokens=5, regex="7+").index(eos) == 5
    assert len(tokens(min_tokens=5, regex="77")) == 2


def test_a_stop_string_may_spell_a_special_token(cluster, sdk):
    (start,) = cluster.client.tokenize("<|im_start|>", raw=True)
    reply = ask(sdk, stop="<|im_start|>", logit_bias={start: 100}, max_tokens=9)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)


def test_without_cache_prompt_a_prompt_is_computed_again(cluster, sdk):
    prompt, options = list(range(200, 330)), {"seed": 1, "max_tokens": 2}
    answers = [
        cluster.client.generate(prompt, cache_prompt=each, **options)
        for each in (None, True, False)
    ]
    assert [answer.stats.cached_tokens for answer in answers] == [0, 128, 0]
    assert len({answer.token_ids for answer in answers}) == 1
    body = {"cache_prompt": False, **options}
    usage = sdk.completions.create(model="any", prompt=prompt, extra_body=body).usage
    assert usage.prompt_tokens_details.cached_tokens == 0


def test_template_variables_reach_the_template_on_both_apis(cluster, sdk):
    variables = {"chat_template_kwargs": {"bos_token": "x"}}
    with pytest.raises(InvalidRequestError, match="cannot set 'bos_token'"):
        cluster.client.tokenize("Hello", **variables)
    with pytest.raises(openai.BadRequestError, match="cannot set 'bos_token'"):
        ask(sdk, **variables)


def test_the_tokens_of_an_image_are_refused_without_it(cluster):
    ids = cluster.client.tokenize("What?", images=Image(pictures.encoded(pictures.quadrants())))
    with pytest.raises(InvalidRequestError, match="stands for an image"):
        cluster.client.generate(ids)


def test_each_prompt_of_the_largest_batch_gets_the_answer_that_it_gets_alone(cluster, sdk):
    prompts = [f"Story {number}" for number in range(limits.MAX_HTTP_ANSWERS)]
    options = {"seed": 1, "max_tokens": 2}
    reply = sdk.completions.create(model="any", prompt=prompts, **options)
    assert [choice.index for choice in reply.choices] == list(range(128))
    for index in range(0, len(prompts), 9):
        alone = cluster.client.generate(prompts[index], raw=True, **options)
        assert reply.choices[index].text == alone.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("bad", ["", [99999], "7" * 2048, "<image>"], ids=lambda bad: str(bad)[:7])
def test_a_bad_prompt_late_in_a_batch_is_a_400(sdk, stream, bad):
    with pytest.raises(openai.BadRequestError, match="prompt 20 of 20: "):
        sdk.completions.create(model="any", prompt=["a"] * 19 + [bad], stream=stream)
