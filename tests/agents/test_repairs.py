"""Histories and tools as agents send them, on templates that would refuse or lose them."""

import json
from dataclasses import replace

import pytest

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, PromptTooLongError
from kvrelay.core.job import Prompt
from kvrelay.core.request import Chat, Message, Request, Tool, ToolCall, ToolChoice
from kvrelay.prompt.chat.variables import parse_variables
from kvrelay.prompt.contexts import History
from kvrelay.prompt.tools import given_names
from tests.agents.answers import ask, babbling, generate
from tests.agents.dialects import Dialect, speaker
from tests.agents.histories import CHATS, TOOLS, call, reference_ids, result, says, text_of
from tests.agents.strict_dialects import STRICT
from tests.agents.templates import faults_in_histories, faults_in_tools

RULES, HI, YES = says("system", "Rules"), says("user", "Hi"), says("assistant", "Yes")


def text_on(name, *messages, **options):
    return text_of(speaker(STRICT[name]).prompter, Chat(messages, **options))


def with_schema(schema):
    return (Tool("f", "Do.", json.dumps(schema)),)


@pytest.mark.parametrize("name", STRICT)
def test_any_history_is_taken_whole_and_forges_nothing(name):
    dialect = STRICT[name]
    words = [word for word in dialect.words if word.startswith("<") and word != "<b>"]
    prompter, names = speaker(dialect).prompter, ("<|end_of_text|>", *dialect.specials, *words)
    assert list(faults_in_histories(prompter, names, range(25))) == []


@pytest.mark.parametrize("tools", [(), TOOLS], ids=["no tools", "tools"])
@pytest.mark.parametrize(
    "name", ["qwen3.5", "ministral", "gpt-oss", "system first", "system dropped"]
)
def test_a_late_system_message_is_a_users_text_in_its_place(name, tools):
    earlier = (RULES, HI, YES)
    for after in (), (says("user", "More"),):
        text = text_on(name, *earlier, says("system", "Hurry"), *after, tools=tools)
        assert text == text_on(name, *earlier, says("user", "Hurry"), *after, tools=tools)


def test_a_late_system_message_stays_one_where_the_template_keeps_it():
    prompter, reference = speaker("qwen3")
    chat = Chat((RULES, HI, YES, says("system", "Hurry"), HI))
    assert list(prompter.prompt(chat).token_ids) == reference_ids(reference, chat, "hermes")


def test_a_reminder_in_a_tool_loop_keeps_the_loops_thoughts_and_so_the_whole_prefix():
    loop, ending = CHATS["result"].messages, "<|im_start|>assistant\n<think>\n"
    before = text_on("qwen3.5", *loop).removesuffix(ending)
    after = text_on("qwen3.5", *loop, says("system", "Hurry"))
    assert "Look it up." in before
    assert after == f"{before}<|im_start|>user\nHurry<|im_end|>{ending}"


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ((HI, says("user", "More")), (says("user", "Hi\n\nMore"),)),
        ((YES, HI), (says("user", "Begin."), YES, HI)),
        ((RULES, HI), (says("user", "Rules\n\nHi"),)),
        ((RULES, YES, HI), (says("user", "Rules"), YES, HI)),
        ((HI, says("assistant", ""), HI), (says("user", "Hi\n\nHi"),)),
        ((HI, YES, YES, HI), (HI, says("assistant", "Yes\n\nYes"), HI)),
    ],
)
def test_a_chat_without_tools_is_repaired(sent, meant):
    assert text_on("no system", *sent) == text_on("no system", *meant)


def test_a_repair_leaves_the_earlier_prompt_as_it_was():
    options = {"tools": (Tool("bare"),)}
    earlier = (HI, call("bare"), result("bare", "ok"), YES, HI)
    before = text_on("ministral", *earlier, **options)
    assert text_on("ministral", *earlier, YES, HI, HI, **options).startswith(before)


def test_gemma_has_the_text_before_its_call_and_its_turn_still_open():
    spoken = call("f", "Let me look.", "Hm.")
    expected = (
        "<|turn>user\nHi<turn|><|turn>model\n<|channel>thought\nHm.<channel|>Let me look."
        '<|tool_call>call:f{}<tool_call|><|tool_response>f<|"|>ok<|"|>'
    )
    assert text_on("gemma4", HI, spoken, result("f", "ok")) == expected
    apart = says("assistant", "Let me look.", "Hm."), call("f")
    assert text_on("gemma4", HI, *apart, result("f", "ok")) == expected


def test_gemma_is_otherwise_as_in_transformers():
    prompter, reference = speaker(STRICT["gemma4"])
    for chat in CHATS["question"], CHATS["result"]:
        assert list(prompter.prompt(chat).token_ids) == reference_ids(reference, chat, "gemma4")


def test_a_call_with_no_result_does_not_take_that_of_the_next():
    both = Message("assistant", (), tool_calls=call("one").tool_calls + call("two").tool_calls)
    text = text_on("qwen3", HI, both, result("two", "Second"))
    assert text.index("This call has no result.") < text.index("Second")
    assert text_on("gemma4", HI, call("f")).endswith('This call has no result.<|"|>')


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss", "qwen3", "no system"])
def test_every_field_of_a_hard_or_sloppy_schema_is_declared(name):
    assert list(faults_in_tools(speaker(STRICT[name]).prompter)) == []


def test_references_and_optional_values_are_declared_in_the_templates_own_terms():
    place = {"type": "object", "properties": {"city": {"type": "string"}}}
    linked = {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}], "description": "Where"}
    sent = {"type": "object", "properties": {"at": linked}, "$defs": {"Place": place}}
    meant = {"type": "object", "properties": {"at": place | {"description": "Where"}}}
    meant["properties"]["at"]["nullable"] = True
    prompter, reference = speaker(STRICT["gemma4"])
    ids = prompter.prompt(Chat((HI,), tools=with_schema(sent))).token_ids
    assert list(ids) == reference_ids(reference, Chat((HI,), tools=with_schema(meant)), "gemma4")


def test_references_that_multiply_are_not_all_written_out():
    def level(at):
        arguments = {name: {"$ref": f"#/$defs/{at + 1}"} for name in "abcdefgh"}
        return {"type": "object", "properties": arguments}

    tools = with_schema(level(0) | {"$defs": {str(at): level(at) for at in range(1, 12)}})
    assert len(text_on("gemma4", HI, tools=tools)) < 10 * len(tools[0].parameters)


def test_only_the_tool_on_which_a_template_fails_is_changed():
    fussy = "{% for t in tools or [] %}{{ t.function.parameters.required | join }}{% endfor %}"
    dialect = STRICT["qwen3"]._replace(template=fussy + STRICT["qwen3"].template)
    tools = (Tool("a", "", '{"required": null}'), Tool("b", "", '{"enum": null}'))
    text = text_of(speaker(dialect).prompter, Chat((HI,), tools=tools))
    assert '{"name": "a", "parameters": {}}' in text
    assert '{"name": "b", "parameters": {"enum": null}}' in text


DEEP = '{"a":' * 65 + "1" + "}" * 65


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *(
            (text, {"invalid_arguments": text})
            for text in ('{"harbour": "Ber', "[]", '{}{"a":1}', '"a"', "7", DEEP, "[" * 5000)
        ),
        (json.dumps('{"harbour": "Bergen"}'), {"harbour": "Bergen"}),
        (r'{"a": "\ud83c \ud83c\udf0a \\ud83c \uDF0A"}', {"a": "\ufffd 🌊 \\ud83c \ufffd"}),
        (json.dumps(r'{"a": "\ud83c"}'), {"a": "\ufffd"}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_failed_call_is_shown_with_its_result(arguments, shown):
    failed = Message("assistant", (), tool_calls=(ToolCall("1", "", arguments),))
    text = text_on("qwen3", HI, failed, Message("tool", ("Bad arguments.",), tool_call_id="1"))
    assert json.dumps({"name": "unnamed_tool", "arguments": shown}, ensure_ascii=False) in text
    assert "<tool_response>Bad arguments.</tool_response>" in text


def test_half_a_pair_in_a_schema_or_a_variable_is_replaced():
    assert parse_variables(r'{"a": "x\ud83d"}') == {"a": "x\ufffd"}
    schema = r'{"properties": {"a": {"enum": ["x\ud83d"]}}}'
    chat = Chat((HI,), tools=(Tool("f", "", schema, strict=True),))
    prompter = speaker("qwen3").prompter
    (tool,) = prompter.resolve(Request(chat)).structure.calls.tools
    assert json.loads(tool.parameters)["properties"]["a"]["enum"] == ["x\ufffd"]
    assert '["x\ufffd"]' in text_of(prompter, chat)


def test_of_tools_with_one_name_the_last_counts():
    def job(*tools):
        job = speaker("qwen3").prompter.resolve(Request(Chat((HI,), tools=tools)))
        return job.prompt, job.structure

    assert job(*TOOLS, TOOLS[0]) == job(*TOOLS) == job(Tool("weather", "Older."), *TOOLS[::-1])


@pytest.mark.parametrize("name", ["get tide", "a@b's #1", "search (web)", 'say "hi"', "a\nb", "{}"])
def test_a_tool_with_an_odd_name_is_declared_and_called_under_one_name(name):
    made = Message("assistant", (), tool_calls=(ToolCall("1", name, ""),))
    chat = Chat((HI, made, result("1", "ok")), tools=(Tool(name), Tool("search_web")))
    prompter = speaker("qwen3").prompter
    job = prompter.resolve(Request(chat, tool_choice=ToolChoice("required", (name,))))
    (tool,) = job.structure.calls.tools
    assert given_names(chat.tools)[tool.name] == name
    assert (tool.name == name) == (name in ("get tide", "a@b's #1"))
    assert text_of(prompter, chat).count(f'"name": "{tool.name}"') == 2


@pytest.mark.parametrize("dialect", ["qwen3", "qwen3.5", "ministral", "gemma4", "lfm2"])
def test_each_notation_reads_back_a_name_with_spaces_and_signs(dialect):
    prompter, name = speaker(dialect).prompter, "get tide, a@b's #1 = é"
    options = {"parallel": False, "chat": {"reasoning_effort": "none"}}
    request = ask({name: {"properties": {}}}, "required", **options)
    assert generate(prompter, request, babbling(prompter)).calls == [(name, {})]


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([Tool(f"t{at}") for at in range(4097)], "4097 tools; the limit is 4096"),
        ([Tool("f", "a" * 1_000_000)], "the limit is 1000000"),
        ([Tool("f", "", "{")], "the tool 'f': the JSON Schema is not valid JSON"),
        ([Tool("f", "", "[]", strict=True)], "the tool 'f': the JSON Schema must be an object"),
        ([Tool("")], "tool 1 has no name"),
    ],
)
def test_tools_that_no_shorter_history_would_help_are_refused(tools, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        text_on("qwen3", HI, tools=tuple(tools))
    assert not isinstance(refusal.value, PromptTooLongError)


def test_many_tools_are_all_declared():
    text = text_on("qwen3", HI, tools=tuple(Tool(f"t{at}") for at in range(150)))
    assert text.count('"name"') == 150


@pytest.mark.parametrize(
    "messages",
    [
        (HI,) * (limits.MAX_MESSAGES + 1),
        (Message("user", ("a",) * (limits.MAX_PARTS + 1)),),
        (says("user", "a" * (limits.MAX_PROMPT_CHARACTERS + 1)),),
        (replace(YES, tool_calls=call("f").tool_calls * (limits.MAX_HISTORY_TOOL_CALLS + 1)),),
    ],
    ids=["messages", "parts", "characters", "calls"],
)
def test_a_limit_that_a_shorter_history_would_meet_says_so(messages):
    with pytest.raises(PromptTooLongError, match="the limit is"):
        text_on("qwen3", *messages)


_CHECKED = (
    "{% set level = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('no') if level not in ['low', 'medium', 'xhigh'] }}{{ level }}"
)


@pytest.mark.parametrize(
    ("opening", "printed"),
    [
        (_CHECKED, "xhigh low low medium xhigh xhigh xhigh"),
        (
            "{{ 'high' if reasoning_effort == 'high' else 'max' }}",
            "max high high high high max max",
        ),
        ("{{ 'max' if reasoning_effort == 'max' else '-' }}", "- - - - - - max"),
        ("{{ reasoning_effort | default('medium') }}", "none minimal low medium high xhigh max"),
    ],
    ids=["refuses", "defaults upwards", "defaults downwards", "prints any"],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(opening, printed):
    prompter = speaker(Dialect("plain", opening + " {{ messages[0].content }}")).prompter
    efforts = "none", "minimal", "low", "medium", "high", "xhigh", "max"
    texts = [text_of(prompter, Chat((HI,), reasoning_effort=effort)) for effort in efforts]
    assert [text.split()[0] for text in texts] == printed.split()


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "ministral", "gpt-oss"])
def test_a_context_that_ends_in_a_call_holds_what_its_result_will_follow(name):
    prompter, chat = speaker(STRICT[name]).prompter, CHATS["result"]
    _, held = History(Prompt(())).plus(replace(chat, messages=chat.messages[:-1]), (), prompter)
    assert prompter.prompt(chat).token_ids[: len(held)] == held.token_ids
    assert "[1]" in prompter.tokenizer.decode(held.token_ids)  # from the call's arguments


@pytest.mark.parametrize("name", STRICT)
def test_results_stay_with_calls_that_came_in_answers_of_their_own(name):
    asked = [
        Message("assistant", (), tool_calls=(ToolCall(id * 9, "f", f'{{"at": "{place}"}}'),))
        for id, place in (("a", "Bergen"), ("b", "Oslo"))
    ]
    found = [Message("tool", (it,), tool_call_id=id * 9) for id, it in (("a", "1.4"), ("b", "0.3"))]
    for results in found, found[::-1]:
        text = text_on(name, HI, *asked, *results, tools=TOOLS)
        assert text.index("Bergen") < text.index("Oslo") and text.index("1.4") < text.index("0.3")


@pytest.mark.parametrize("name", STRICT)
def test_an_earlier_call_may_have_any_name(name):
    asked = Message("assistant", (), tool_calls=(ToolCall("a" * 9, "tide<|channel|>x", "{}"),))
    found = Message("tool", ("1.4",), tool_call_id="a" * 9)
    assert "tide_channel_x" in text_on(name, HI, asked, found, tools=TOOLS)


def test_a_closing_marker_on_its_own_line_ends_a_thought_only_under_inline_reasoning():
    history = HI, says("assistant", "It ends with:\n</think>\n\nand so on."), says("user", "More")
    assert "It ends with:" in text_on("qwen3.5", *history)
    assert "It ends with:" not in text_on("qwen3.5", *history, inline_reasoning=True)
