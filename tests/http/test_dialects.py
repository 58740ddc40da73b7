"""Bodies as agent frameworks and the clients of vLLM and llama.cpp write them."""

import json
import re

import pytest
from openai.types.chat import ChatCompletionMessage

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Message
from kvrelay.core.sampling import Constraint
from tests.http.bodies import HELLO, chat, completion, picture, saying

SCHEMA = {"type": "object", "required": ["a"]}
NO_FILE = "data:;base64,"


def plain_completion(**fields):
    return completion(**{"prompt": "a"} | fields)


on_both_routes = pytest.mark.parametrize("route", [chat, plain_completion])


def reply_as_history(**fields):
    (request,) = chat(messages=[*HELLO, {"role": "assistant", **fields}, *HELLO])
    return request.input.messages[1]


@pytest.mark.parametrize("fields", [{"content": None}, {}, {"content": []}])
def test_an_assistant_without_content_had_an_empty_turn(fields):
    assert reply_as_history(**fields) == Message("assistant", ())


@pytest.mark.parametrize(
    "fields",
    [
        ChatCompletionMessage(role="assistant", content="Yes").model_dump(),
        {"content": "Yes", "reasoning": {"id": "1"}, "provider_specific_fields": {"a": None}},
        {"content": "Yes", "tool_calls": [], "images": [], "thinking_blocks": [{}], "id": 7},
        {"content": "Yes", **{f"note {number}": number for number in range(50)}},
        {"content": ["Yes"]},
        {"content": [{"type": "output_text", "text": "Yes", "annotations": [], "index": 0}]},
        {"content": [{"type": "refusal", "refusal": "Yes"}]},
        {"content": None, "refusal": "Yes"},
    ],
)
def test_a_reply_is_its_text_whatever_notes_are_on_it(fields):
    assert reply_as_history(**fields) == Message("assistant", ("Yes",))


@pytest.mark.parametrize(
    "field",
    [
        {"function_call": {"name": "f"}},
        {"audio": {"id": "1"}},
        {"images": ["aGk="]},
        {"prefix": True},
    ],
)
def test_what_a_model_would_read_is_no_note(field):
    notes = {f"note {number}": number for number in range(50)}
    with pytest.raises(InvalidRequestError, match=rf"\[1\].{next(iter(field))} is not supported"):
        reply_as_history(content="Yes", **notes, **field)


@pytest.mark.parametrize(
    ("route", "name", "more"),
    [
        *((chat, name, {}) for name in ("max_tokens", "max_completion_tokens", "n_predict")),
        *((chat, name, {}) for name in ("n", "n_cmpl", "repeat_last_n")),
        (chat, "top_logprobs", {"logprobs": True}),
        (plain_completion, "logprobs", {}),
        (plain_completion, "best_of", {"n": 4}),
    ],
)
def test_a_whole_float_is_an_integer_and_no_other_is(route, name, more):
    assert repr(route(seed=1, **more, **{name: 4.0})) == repr(route(seed=1, **more, **{name: 4}))
    with pytest.raises(InvalidRequestError, match=f"{name}.*4.5"):
        route(**more, **{name: 4.5})


@pytest.mark.parametrize(
    "holding",
    [
        lambda token: {"prompt": [token, 5]},
        lambda token: {"prompt": [[5], [token]]},
        lambda token: {"stop_token_ids": [token]},
        lambda token: {"logit_bias": {token: 1}},
        lambda token: {"logit_bias": [[token, 1]]},
    ],
)
def test_so_is_a_token_id(holding):
    whole, integer = (plain_completion(seed=1, **holding(token)) for token in (4.0, 4))
    assert repr(whole) == repr(integer)
    for wrong in 4.5, True:
        with pytest.raises(InvalidRequestError, match=next(iter(holding(4)))):
            plain_completion(**holding(wrong))


@on_both_routes
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1.2, "repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2}),
        (
            {"repeat_penalty": 1.2, "presence_penalty": 1, "repeat_last_n": 0},
            {"repetition_penalty": 1},
        ),
        ({"repeat_last_n": 64}, {"penalty_window": 64}),
        ({"n_predict": 9}, {"max_tokens": 9}),
        ({"n_predict": 9, "max_tokens": 9}, {"max_tokens": 9}),
        ({"n_cmpl": 2, "best_of": 2}, {"n": 2}),
        ({"regex": "a", "guided_regex": "a"}, {"regex": "a"}),
        ({"logit_bias": [[7, 2.5], [8, False]]}, {"logit_bias": {"7": 2.5, "8": -100}}),
        ({"stop": ["", "a"]}, {"stop": "a"}),
        ({"stop": "", "logit_bias": [], "structured_outputs": {}, "logprobs": False}, {}),
    ],
)
def test_another_servers_spelling_is_the_same_request(route, theirs, ours):
    assert route(seed=1, **theirs) == route(seed=1, **ours)


@on_both_routes
@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_minus_one_tokens_is_no_limit(route, name):
    assert route(**{name: -1})[0].max_tokens is None


def test_original_detail_is_high_and_an_empty_text_beside_an_image_is_nothing():
    original = picture(NO_FILE, detail="original") | {"text": "", "uuid": "a"}
    high = picture(NO_FILE, detail="high")
    assert chat(seed=1, **saying(original)) == chat(seed=1, **saying(high))


@on_both_routes
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"guided_json": SCHEMA}, SCHEMA),
        ({"guided_json": json.dumps(SCHEMA)}, SCHEMA),
        ({"json_schema": SCHEMA}, SCHEMA),
        ({"json_schema": {}}, {}),
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}}, SCHEMA),
        ({"structured_outputs": {"json_object": True, "regex": None}}, {"type": "object"}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, SCHEMA),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, SCHEMA),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, {}),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, SCHEMA),
        ({"json_schema": SCHEMA, "guided_json": SCHEMA}, SCHEMA),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}},
            {"type": "object"},
        ),
    ],
)
def test_every_way_to_give_a_schema(route, fields, expected):
    constraint = route(**fields)[0].constraint
    assert (constraint.kind, json.loads(*constraint.values)) == ("json_schema", expected)


def test_structured_outputs_takes_a_regex_or_choices():
    assert chat(structured_outputs={"regex": ""})[0].constraint == Constraint("regex", ("",))
    assert chat(structured_outputs={"choice": ["a"]})[0].constraint == Constraint("choices", ("a",))


# The values that each server's own request has when nothing is changed.
DEFAULTS = {
    "vLLM": """{
        "use_beam_search": false, "length_penalty": 1.0, "stop_token_ids": [], "min_tokens": 0,
        "include_stop_str_in_output": false, "ignore_eos": false, "skip_special_tokens": true,
        "spaces_between_special_tokens": true, "truncate_prompt_tokens": null, "bad_words": [],
        "allowed_token_ids": null, "echo": false, "priority": 0, "request_id": "abc",
        "return_token_offsets": false, "return_mm_kwargs": true, "routed_experts_prompt_start": 0
    }""",
    "llama.cpp": """{
        "cache_prompt": true, "id_slot": -1, "n_keep": 0, "n_discard": 0, "n_indent": 0,
        "n_probs": 0, "min_keep": 0, "typical_p": 1.0, "top_n_sigma": -1.0, "repeat_penalty": 1.0,
        "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "xtc_probability": 0.0,
        "xtc_threshold": 0.1, "dry_multiplier": 0.0, "dry_base": 1.75, "dry_allowed_length": 2,
        "dry_penalty_last_n": -1, "dry_sequence_breakers": [":"], "mirostat": 0,
        "mirostat_tau": 5.0, "mirostat_eta": 0.1, "grammar": "", "lora": [], "logit_bias": [],
        "t_max_predict_ms": -1, "timings_per_token": false, "post_sampling_probs": false
    }""",
}


@on_both_routes
@pytest.mark.parametrize("server", DEFAULTS)
def test_another_servers_defaults_change_nothing(route, server):
    # A neutral value is still set, and so overrides the model's own default.
    ours = {"repetition_penalty": 1} if server == "llama.cpp" else {}
    assert route(seed=1, **json.loads(DEFAULTS[server])) == route(seed=1, **ours)


@pytest.mark.parametrize("more", [{}, {"add_generation_prompt": False}])
def test_a_chat_keeps_its_template_options(more):
    (request,) = chat(continue_final_message=True, chat_template_kwargs={"a": None}, **more)
    assert request.input.continue_final_message
    assert request.input.chat_template_kwargs == {"a": None}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mirostat": 2, "mirostat_tau": 5}, "mirostat is not supported; leave it out, or send 0"),
        ({"dry_multiplier": 0.8}, "dry_multiplier is not supported"),
        ({"use_beam_search": True}, "use_beam_search is not supported; leave it out, or send f"),
        ({"grammar": 'root ::= "a"'}, "grammar is not supported"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar is not supported"),
        ({"truncate_prompt_tokens": 9}, "truncate_prompt_tokens is not supported; leave it out"),
        ({"add_special_tokens": True}, "add_special_tokens is not supported"),
        ({"chat_template": "{{ a }}"}, "chat_template is not supported"),
        ({"repeat_penalty": 2, "repetition_penalty": 1}, "repetition_penalty and repeat_penalty"),
        ({"n_predict": 1, "max_tokens": 2}, "max_tokens and n_predict disagree"),
        ({"guided_json": SCHEMA, "json_schema": {}}, "json_schema and guided_json ask for"),
        ({"guided_json": {"type": "array"}, "response_format": {"type": "json_object"}}, "only"),
        ({"n": 1, "n_cmpl": 2}, "n and n_cmpl disagree"),
        ({"guided_json": [1]}, "guided_json must be a JSON Schema"),
        ({"response_format": {"schema": SCHEMA}}, "needs the type json_object"),
        ({"logit_bias": [["the", 1]]}, "[token id, bias] pairs"),
        ({"logit_bias": [[1, 1], [1, 2]]}, "one for each token"),
        ({"stop_token_ids": [1] * (limits.MAX_STOP_TOKEN_IDS + 1)}, "the limit is 1024"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "the opposite"),
        ({"add_generation_prompt": False}, "the opposite"),
        ({"chat_template_kwargs": {"a": "x" * 20_000}}, "chat_template_kwargs is too long"),
        # A name that kvrelay does not know is the user's own text, so it is quoted.
        ({"my secret": 1}, "'my secret' is not supported in the body"),
        (saying(picture(NO_FILE) | {"min_pixels": 9}), "'min_pixels' is not supported in messa"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(fields, words):
    with pytest.raises(InvalidRequestError, match=re.escape(words)):
        chat(**fields)
