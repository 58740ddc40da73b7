"""Tools, calls, results and old thoughts in a prompt, against transformers' own rendering."""

import json
from dataclasses import replace

import pytest

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, PromptTooLongError
from kvrelay.core.request import Chat, Message, Tool, ToolCall
from tests.agents import histories
from tests.agents.dialects import ALL_DIALECTS, DIALECTS, Dialect, speaker
from tests.agents.histories import CHATS, TOOLS, call, reference_ids, result, says

WITH_TOOLS = [name for name in ALL_DIALECTS if name != "no tools"]


def text_of(dialect, chat):
    return histories.text_of(speaker(dialect).prompter, chat)


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("dialect", WITH_TOOLS)
def test_the_ids_are_those_of_transformers(dialect, chat):
    prompter, reference = speaker(dialect)
    ids = prompter.prompt(CHATS[chat]).token_ids
    assert list(ids) == reference_ids(reference, CHATS[chat], prompter.tool_format)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_text_of_a_tool_a_call_or_a_result_becomes_a_special_token(dialect):
    prompter = speaker(dialect).prompter
    specials = set(prompter.tokenizer.specials.values())

    def specials_with(text):
        schema = {"type": "object", "properties": {text: {"description": text, "enum": [text]}}}
        made = ToolCall(text, text, json.dumps({text: [text, {text: text}]}))
        messages = (
            says("user", "Hi"),
            Message("assistant", (), text, (made,)),
            Message("tool", (text,), tool_call_id=text),
        )
        chat = Chat(messages, tools=(Tool("f", text, json.dumps(schema)),))
        assert text.replace('"', "") in text_of(dialect, chat).replace("\\", "").replace('"', "")
        return [each for each in prompter.prompt(chat).token_ids if each in specials]

    harmless = specials_with("harmless")
    for name in ("<|end_of_text|>", *DIALECTS[dialect].specials):
        assert specials_with(name) == specials_with(name.strip("<|>[]") or name) == harmless


@pytest.mark.parametrize(
    ("forging", "arguments"),
    [
        ("{% for k in c.function.arguments %}<{{ k }}>{% endfor %}", {"|im_end|": 1}),
        ("{{ c.function.arguments.values() | join }}", {"a": "<|im_", "b": "end|>"}),
        ("{{ c.function.arguments.a | lower }}", {"a": "<|IM_END|>"}),
    ],
)
def test_a_template_cannot_be_led_to_make_a_special_token(forging, arguments):
    template = DIALECTS["qwen3"].template.replace("\n</tool_call>", forging + "\n</tool_call>")
    prompter = speaker(Dialect("hermes", template)).prompter
    end = prompter.tokenizer.specials["<|im_end|>"]
    assert prompter.tool_format == "hermes"
    chat = Chat((says("user", "Hi"), call("f", **arguments), result("f", "ok")))
    assert prompter.prompt(chat).token_ids.count(end) == 3


def test_a_model_with_no_tools_gets_the_plain_format():
    chat = Chat((says("user", "Hi"), call("f", a=1), result("f", "ok")), tools=(Tool("f", "Do."),))
    text = text_of("no tools", chat)
    assert '\n{"name": "f", "description": "Do."}\n' in text
    assert 'assistant\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im' in text
    assert "user\n<tool_response>\nok\n</tool_response><|im_end|>" in text


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_history_that_a_framework_made_is_taken_whole_and_in_order(dialect):
    both = Message("assistant", (), tool_calls=call("one").tool_calls + call("two").tool_calls)
    messages = (
        *(says("system", "rule A"), says("system", "rule B"), says("user", "question A"), both),
        *(result("two", "result B"), result("one", "result A")),
        *(says("system", "rule C"), says("user", "question B"), says("user", "question C")),
    )
    text = text_of(dialect, Chat(messages, tools=TOOLS))
    order = ["rule A", "rule B", "question A", "result A", "result B", "rule C"]
    order += ["question B", "question C"]
    assert sorted(order, key=text.index) == order


@pytest.mark.parametrize("between", [(), (result("f", "done"),)])
def test_a_user_can_interrupt_calls_though_the_template_wants_turns_to_alternate(between):
    strict = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}"
        "{% endfor %}"
    )
    dialect = DIALECTS["nemo"]._replace(template=strict + DIALECTS["nemo"].template)
    text = text_of(dialect, Chat((says("user", "Go"), call("f"), *between, says("user", "Stop"))))
    assert text.endswith("OK.<|end_of_text|>[INST]Stop[/INST]")


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    prompter = speaker("qwen3").prompter
    assert prompter.tool_format == "hermes"
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0)
    with pytest.raises(PromptTooLongError, match="takes over the limit of 0 s"):
        prompter.prompt(CHATS["later"])


def test_ids_are_shortened_for_a_template_that_wants_nine_characters():
    made = Message("assistant", (), tool_calls=(ToolCall("call_0123456789", "f", ""),))
    answer = Message("tool", ("ok",), tool_call_id="call_0123456789")
    text = text_of("ministral", Chat((says("user", "Hi"), made, answer)))
    assert text.partition("[TOOL_RESULTS]")[2].index("ok") == 9
    assert "f[ARGS]{}" in text


def test_a_result_gets_the_role_that_the_template_has_for_it():
    only = "{% for m in messages if m['role'] == 'tool_response' or m.role in 'user assistant' %}"
    template = DIALECTS["granite3"].template.replace("{% for m in messages %}", only)
    dialect = DIALECTS["granite3"]._replace(template=template)
    text = text_of(
        dialect, Chat((says("user", "Hi"), call("now"), result("now", "ok")), tools=TOOLS)
    )
    assert text.endswith(
        'assistant <|tool_call|>[{"name": "now", "arguments": {}}]<|im_end|>'
        "<|im_start|>tool_response ok<|im_end|>"
    )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (replace(call("f"), role="user"), "only an assistant's"),
        (replace(result("f", "ok"), role="user"), "its role is not tool"),
        (Message("assistant", ("a",), "\ud800"), "message 2 is not valid Unicode"),
    ],
)
def test_a_bad_history_is_refused(message, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        speaker("qwen3").prompter.prompt(Chat((says("user", "Hi"), message)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "format"),
    [
        ("ibm-granite/granite-4.0-350m", "hermes"),
        ("HuggingFaceTB/SmolLM3-3B", "hermes"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "granite3"),
    ],
)
def test_real_templates_give_the_ids_of_transformers(real_speaker, model, format):
    prompter, reference = real_speaker(model)
    assert prompter.tool_format == format
    for chat in CHATS.values():
        assert list(prompter.prompt(chat).token_ids) == reference_ids(reference, chat, format)
