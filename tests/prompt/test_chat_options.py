"""Continued messages, template variables and the date, held to transformers."""

import shutil
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Image
from kvrelay.prompt.chat.variables import parse_variables
from kvrelay.prompt.prompter import Prompter
from tests.prompt.cases import MODELS, chat, write_model_assets
from tests.support.pictures import encoded, noise

QUESTION = "{{ messages[0].content }}<|eot_id|>"
# As Llama 3.2 has it: the clock is read only when no date is given.
DATED = (
    "{% if date_string is not defined %}{% set date_string = strftime_now('%d %b %Y %H%z') %}"
    "{% endif %}{{ bos_token }}Today: {{ date_string }}\n"
)


def continued(*turns):
    return replace(chat(*turns), continue_final_message=True)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("text", ["It is", "It is ", " 1.\n\n", '{"a": \ue002'])
def test_a_continued_message_equals_transformers(kit_of, model, text):
    kit = kit_of(model)
    for turns in [("user", "Hi"), ("assistant", text)], [("user", text)]:
        if kit.prompter.accepts_images:
            messages = [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in turns]
            (expected,) = kit.processor.apply_chat_template(
                messages, continue_final_message=True, tokenize=True
            )
        else:
            messages = [{"role": role, "content": text} for role, text in turns]
            encoding = kit.reference.apply_chat_template(messages, continue_final_message=True)
            expected = encoding.input_ids
        assert list(kit.prompter.prompt(continued(*turns)).token_ids) == expected


@pytest.mark.parametrize("model", ["llama", "llama3", "mllama", "tiktoken"])
def test_to_continue_an_empty_answer_is_to_begin_one(kit_of, model):
    prompt = kit_of(model).prompter.prompt
    assert prompt(continued(("user", "Hi"), ("assistant",))) == prompt(chat(("user", "Hi")))


def test_a_continued_message_keeps_the_image_at_its_end(kit_of):
    prompt = kit_of("mllama").prompter.prompt(continued(("user", "A", Image(encoded(noise(9, 9))))))
    assert prompt.images[0].spans[-1].stop == len(prompt)


@pytest.fixture
def templated(kit_of, tmp_path):
    """Takes a template's opening, and gives a function from variables to a prompt's ids."""

    def templated(opening):
        source = shutil.copytree(kit_of("llama3").source, tmp_path / "model")
        (source / "chat_template.jinja").write_text(opening + QUESTION)
        write_model_assets(source, tmp_path / "out")
        prompter = Prompter(tmp_path / "out", context=2048, vocab_size=512)

        def ids(**variables):
            request = replace(chat(("user", "Hi")), chat_template_kwargs=variables)
            return list(prompter.prompt(request).token_ids)

        return ids

    return templated


@pytest.mark.parametrize(
    ("opening", "variables"),
    [
        (DATED, {"date_string": " 26 Jul 2024 ", "unused": {"a": ["<b>"]}}),
        ("{{ 'think' if enable_thinking else n + 1 }}", {"enable_thinking": False, "n": 2}),
        ("{% if mode == 'deep' %}<|python_tag|>{% endif %}", {"mode": "deep"}),
        ("{{ raise_exception('no') if tone != 'dry' }}{{ tone | upper }}", {"tone": "dry"}),
        ("{{ style.length }}{{ style | tojson }}", {"style": {"length": 'a "short" <b>'}}),
        (
            "{% for key, value in facts.items() %}{{ key + value }}{% endfor %}",
            {"facts": {"a": ""}},
        ),
    ],
)
def test_variables_equal_transformers(kit_of, templated, opening, variables):
    expected = kit_of("llama3").reference.apply_chat_template(
        [{"role": "user", "content": "Hi"}], chat_template=opening + QUESTION, **variables
    )
    assert templated(opening)(**variables) == expected.input_ids


@pytest.mark.parametrize(
    ("opening", "variables", "text"),
    [
        ("{{ a }}", {"a": "<|eot_id|>"}, "<|eot_id|>"),
        ("{{ a + b }}", {"a": "<|eot", "b": "_id|>"}, "<|eot_id|>"),
        ("<|{{ a }}{{ b }}|>", {"a": "eot", "b": "_id"}, "<|eot_id|>"),
        ("<{{ a | lower }}>", {"a": "|EOT_ID|"}, None),
        ("{{ a | lower }}", {"a": "x <|EOT_ID|>"}, "x <|eot_id|>"),
        ("{{ a | replace('-', '') }}", {"a": "x <-|eot_id|->"}, "x <|eot_id|>"),
        (
            "{{ a | tojson }}",
            {"a": {"<|eot_id|>": ["<|eot_id|>"]}},
            '{"<|eot_id|>": ["<|eot_id|>"]}',
        ),
        ("{{ a }}", {"a": "\ue0000\ue001 \ue00099\ue001"}, "\ue0000\ue001 \ue00099\ue001"),
        ("{{ a | reverse }}", {"a": ">|di_toe|<"}, "<|eot_id|>"),
    ],
)
def test_a_variables_text_stays_text_or_is_refused(kit_of, templated, opening, variables, text):
    ids, tokenizer = templated(opening), kit_of("llama3").tokenizer
    if text is None:
        with pytest.raises(InvalidRequestError, match="could become a special token"):
            ids(**variables)
    else:
        assert ids(**variables) == [*tokenizer.encode_exactly(text + "Hi"), *tokenizer.eos_ids[:1]]


def test_the_date_is_that_of_utc_in_any_time_zone(kit_of, templated, monkeypatch):
    ids, before = templated(DATED), datetime.now(UTC)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-14")
        time.tzset()
        text = kit_of("llama3").tokenizer.decode(ids())
    time.tzset()
    assert text in [f"Today: {now:%d %b %Y %H}+0000\nHi" for now in (before, datetime.now(UTC))]


@pytest.mark.parametrize(
    ("given", "printed"),
    [("2024-07-26", "26 Jul 2024 00+0000"), ("2024-07-26T23:30-05:00", "26 Jul 2024 23-0500")],
)
def test_a_request_can_set_the_clock(templated, given, printed):
    ids = templated(DATED)
    assert ids(strftime_now=given) == ids(date_string=printed)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def test_variables_that_cannot_be_taken_are_refused_by_name(templated):
    ids = templated(DATED)
    ids(**nested(limits.MAX_TEMPLATE_KWARGS_DEPTH))
    ids(a="x" * (limits.MAX_TEMPLATE_KWARGS_CHARACTERS - len('{"a":""}')))
    own = "messages", "bos_token", "image_token", "add_generation_prompt", "tools", "namespace"
    for variables, cause in [
        *(({name: "x"}, f"cannot set '{name}'") for name in (*own, "raise_exception")),
        ({"strftime_now": "today"}, "such as 2024-07-26 .* not 'today'"),
        ({"strftime_now": 5}, "such as 2024-07-26"),
        ({"a": "x" * limits.MAX_TEMPLATE_KWARGS_CHARACTERS}, "too long"),
        (nested(limits.MAX_TEMPLATE_KWARGS_DEPTH + 1), "too deeply"),
        ({"a": "\ud83d"}, "Unicode"),
        ({"a": time}, "JSON values"),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            ids(**variables)


@pytest.mark.parametrize("text", ["[]", "{", "[" * 16_000, "{}" + " " * 20_000], ids=len)
def test_json_text_that_is_no_small_object_is_refused(text):
    with pytest.raises(InvalidRequestError, match="chat_template_kwargs"):
        parse_variables(text)
