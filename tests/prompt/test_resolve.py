"""Defaults, and requests that are refused."""

from dataclasses import replace

import pytest

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Chat, Image, Request, SharedPrompt
from kvrelay.core.sampling import Constraint, Sampling
from tests.prompt.cases import chat
from tests.support.pictures import encoded, quadrants
from tests.support.tiny_models import CONTEXT, VISION_FAMILIES


@pytest.fixture
def prompter(kit_of):
    return kit_of("smolvlm").prompter


def test_an_omitted_seed_is_fresh_and_zero_is_a_seed(prompter):
    assert len({prompter.resolve(Request("Hi")).sampling.seed for _ in range(20)}) == 20
    sampling = Sampling(temperature=0, seed=0)
    assert prompter.resolve(Request("Hi", sampling)).sampling == sampling


def test_options_reach_the_job(prompter):
    constraint = Constraint("regex", ("a+",))
    job = prompter.resolve(Request("Hi", logprobs=0, constraint=constraint, cache_salt="pepper"))
    assert (job.logprobs, job.constraint, job.prompt.cache_salt) == (0, constraint, "pepper")
    assert job.stop_token_ids == {prompter.tokenizer.specials["<end_of_utterance>"]}
    assert not prompter.resolve(Request("Hi", ignore_eos=True)).stop_token_ids
    assert prompter.prompt(chat(("user", "Hi")), "pepper").cache_salt == "pepper"


def test_stop_tokens_are_added_to_the_models_own(prompter):
    request = Request("Hi", stop_token_ids=(7,))
    assert prompter.resolve(request).stop_token_ids == {7, *prompter.tokenizer.eos_ids}
    assert prompter.resolve(replace(request, ignore_eos=True)).stop_token_ids == {7}


def test_the_answers_to_one_prompt_share_its_tokens_and_its_images_digests(prompter):
    request = Request(chat(("user", Image(encoded(quadrants())))), shared_prompt=SharedPrompt())
    first = prompter.resolve(request).prompt
    assert prompter.resolve(replace(request, sampling=Sampling(choice_index=1))).prompt is first
    assert prompter.resolve(replace(request, shared_prompt=SharedPrompt())).prompt is not first


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_ids_of_an_image_are_refused_without_it(kit_of, family):
    prompter = kit_of(family).prompter
    ids = prompter.prompt(chat(("user", Image(encoded(quadrants())), "Hi"))).token_ids
    with pytest.raises(InvalidRequestError, match="stands for an image"):
        prompter.resolve(Request(ids))


@pytest.mark.parametrize(
    ("length", "asked", "given"),
    [(1, None, CONTEXT - 1), (10, 5, 5), (10, 10**30, CONTEXT - 10), (CONTEXT - 1, 9, 1)],
)
def test_max_tokens_is_lowered_to_the_room_left(prompter, length, asked, given):
    job = prompter.resolve(Request((5,) * length, max_tokens=asked))
    assert (len(job.prompt), job.max_tokens) == (length, given)


@pytest.mark.parametrize("length", [CONTEXT, CONTEXT + 1])
def test_a_prompt_with_no_room_is_refused_with_both_counts(prompter, length):
    for input in [(5,) * length, "7" * length]:
        with pytest.raises(InvalidRequestError, match=f"{length} tokens.* context of {CONTEXT}"):
            prompter.resolve(Request(input))


def test_image_positions_count_towards_the_context(kit_of):
    prompter = kit_of("llava").prompter
    text = "7" * (CONTEXT - 100)
    prompter.resolve(Request(chat(("user", text))))
    with pytest.raises(InvalidRequestError, match="context"):
        prompter.resolve(Request(chat(("user", *[Image(encoded(quadrants()))] * 8, text))))


def test_a_long_text_of_few_tokens_is_not_taken_for_hopeless(kit_of):
    kit = kit_of("llama")
    text = " assistant" * (CONTEXT - 1)
    assert list(kit.prompter.resolve(Request(text)).prompt.token_ids) == kit.reference.encode(text)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request(""), "empty"),
        (Request(()), "empty"),
        (Request(Chat(())), "no messages"),
        (Request(chat(("user", ""))), "empty"),
        (Request(chat(("user",))), "empty"),
        (Request(chat(("tool" * 25_000, "Hi"))), "message 1 has the role"),
        (Request((1, 512)), "512, outside the vocabulary"),
        (Request((-1,)), "outside the vocabulary"),
        (Request("a\ud83d"), "surrogate"),
        (Request(chat(("user", "Hi"), ("user", "\ude00"))), "message 2 .*surrogate"),
        (Request("Hi", stop=("\ud83d",)), "surrogate"),
        (Request("Hi", cache_salt="\ud83d"), "surrogate"),
        (Request("Hi", stop=("a", "")), "stop string 2 is empty"),
        (Request("Hi", max_tokens=0), "max_tokens"),
        (Request("Hi", Sampling(min_tokens=5), 4), "min_tokens is 5, but max_tokens is only 4"),
        (Request("Hi", Sampling(min_tokens=CONTEXT)), "min_tokens .* the context has room"),
        (Request("Hi", stop_token_ids=(512,)), "stop_token_ids has the token id 512"),
        (Request("Hi", stop_token_ids=(1,) * (limits.MAX_STOP_TOKEN_IDS + 1)), "limit is 1024"),
        (Request("Describe <image>"), "stands for an image"),
        (Request("Hi", logprobs=-1), "logprobs"),
        (Request("Hi", logprobs=limits.MAX_TOP_LOGPROBS + 1), "logprobs"),
        (Request("Hi", Sampling(logit_bias={512: 1})), "logit_bias"),
        (Request("Hi", constraint=Constraint("regex", ("(",))), "regex"),
        (Request("Hi", constraint=Constraint("regex", ("a",)), ignore_eos=True), "ignore_eos"),
    ],
)
def test_bad_requests_get_one_short_line(prompter, request_, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        prompter.resolve(request_)
    assert len(str(refusal.value)) < 300
    assert str(refusal.value).isprintable()


def test_requests_at_the_limits_are_accepted(prompter):
    images = [Image(encoded(quadrants(8, 8)))] * limits.MAX_IMAGES
    request = Request(
        chat(("user", *images, *[""] * (limits.MAX_PARTS - len(images)))),
        stop=("s" * limits.MAX_STOP_CHARACTERS,) * limits.MAX_STOP_STRINGS,
        stop_token_ids=(1,) * limits.MAX_STOP_TOKEN_IDS,
        logprobs=limits.MAX_TOP_LOGPROBS,
        cache_salt="s" * limits.MAX_SALT_CHARACTERS,
    )
    assert len(prompter.resolve(request).prompt.images) == limits.MAX_IMAGES
