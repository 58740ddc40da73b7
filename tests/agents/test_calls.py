"""Every format's grammar and parser together, judged by jsonschema."""

import json
import random

import pytest

from benchmarks.schemas import fault
from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import FinishReason
from kvrelay.core.sampling import Constraint
from kvrelay.prompt.tools import written_name
from tests.agents.answers import ask, babbling, cut_anew, generate, read, wanting
from tests.agents.dialects import ALL_DIALECTS, DIALECTS, speaker
from tests.prompt.test_random_schemas import invented
from tests.support.schemas import TEXT, WHOLE, record
from tests.support.tool_schemas import SCHEMAS

TOOLS = {
    "get": record("city", city=TEXT, days=WHOLE, tags={"type": "array"}, ok={"type": "boolean"}),
    "now": {"properties": {}},
}
ARGUMENTS = {
    "days": 3,
    "city": ' São "P"\n{x} </tool_call> ',
    "tags": ["a", {"b": None}],
    "ok": True,
}
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_TAGGED = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
_HERMES = _TAGGED % ("get", _JSON) + "\n" + _TAGGED % ("now", "{}")
_LIST = f'[{{"name": "get", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]'
_Q = '<|"|>'
_XML = (
    "<tool_call>\n<function=get>\n<parameter=days>\n3\n</parameter>\n"
    f"<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n"
    '<parameter=tags>\n["a", {"b": null}]\n</parameter>\n<parameter=ok>\nTrue\n</parameter>\n'
    "</function>\n</tool_call>",
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
)
# As each family's models write a call of `get` and then one of `now`.
WRITTEN = {
    "hermes": _HERMES,
    "plain": _HERMES,
    "qwen-xml": "\n".join(_XML),
    "lfm3": "\n\n".join(_XML),
    "lfm2": (
        f"<|tool_call_start|>[get(days=3, city={ARGUMENTS['city']!r}, "
        """tags=['a', {"b": null}], ok=True), now()]<|tool_call_end|>"""
    ),
    "llama3": f'{{"name": "get", "parameters": {_JSON}}}',
    "mistral": f"[TOOL_CALLS]get[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "mistral-list": f"[TOOL_CALLS]{_LIST}",
    "phi": f"<|tool_call|>{_LIST}<|/tool_call|>",
    "granite3": f"<|tool_call|>{_LIST}",
    "gemma4": (
        f"<|tool_call>call:get{{days:3,city:{_Q}{ARGUMENTS['city']}{_Q},"
        f"tags:[{_Q}a{_Q},{{b:null}}],ok:true}}<tool_call|><|tool_call>call:now{{}}<tool_call|>"
    ),
}
QUICK = {"chat_template_kwargs": {"enable_thinking": False}}
NOTATIONS = ("qwen3", "qwen3.5", "gemma4", pytest.param("lfm2", marks=pytest.mark.slow))


def say(dialect, text, request):
    prompter = speaker(dialect).prompter
    return generate(prompter, request, wanting(prompter, text))


def written(dialect):
    return WRITTEN[ALL_DIALECTS[dialect].format]


def expected(dialect):
    return [("get", ARGUMENTS), ("now", {})][: 1 if dialect == "llama3" else 2]


@pytest.mark.parametrize("dialect", ALL_DIALECTS)
def test_the_format_is_chosen_from_the_template(dialect):
    assert speaker(dialect).prompter.tool_format == ALL_DIALECTS[dialect].format


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("dialect", ALL_DIALECTS)
def test_calls_as_the_family_writes_them_are_let_through_and_read(dialect, mode):
    before = "Let me see.\n\n" * (mode == "auto" and dialect != "llama3")
    answer = say(dialect, before + written(dialect), ask(TOOLS, mode, chat=QUICK))
    assert (answer.text, answer.calls) == (before.strip(), expected(dialect))
    assert answer.finish is FinishReason.TOOL_CALLS
    assert len({call.id for call in answer.reader.tool_calls}) == len(answer.calls)
    assert sum(bool(delta.tool_calls) for delta in answer.deltas) > 10  # streamed


@pytest.mark.parametrize("count", [12, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_forced_calls_validate_and_any_chunking_gives_the_same_events(dialect, count):
    prompter, chance, finished = speaker(dialect).prompter, random.Random(0), set()
    logits = babbling(prompter)
    for seed in range(count):
        request = ask(SCHEMAS, "required", seed=seed, max_tokens=200, reasoning_budget=5)
        answer = generate(prompter, request, logits)
        assert answer.text == ""
        for call in answer.reader.tool_calls:
            assert not fault(SCHEMAS[call.name], call.arguments), call
            finished.add(call.name)
        is_cut = answer.finish is FinishReason.LENGTH
        assert is_cut or (answer.calls and answer.finish is FinishReason.TOOL_CALLS)
        reason = FinishReason.LENGTH if is_cut else FinishReason.STOP
        again = read(prompter, request, cut_anew(prompter, answer.token_ids, chance), reason)
        assert again.joined() == answer.joined()
    assert len(finished) >= (12 if count > 12 else 3)


@pytest.mark.slow
@pytest.mark.parametrize("dialect", NOTATIONS)
def test_each_schema_can_be_met_in_each_notation(dialect):
    prompter = speaker(dialect).prompter
    logits = babbling(prompter)
    for name, schema in SCHEMAS.items():
        options = {"names": (name,), "parallel": False, "chat": QUICK}
        requests = (ask({name: schema}, "required", seed=seed, **options) for seed in range(4))
        calls = [
            it for each in requests for it in generate(prompter, each, logits).reader.tool_calls
        ]
        assert calls, name
        assert [fault(schema, call.arguments) for call in calls] == [None] * len(calls), calls


@pytest.mark.slow
@pytest.mark.parametrize("dialect", NOTATIONS)
def test_no_mixture_of_keywords_gives_an_invalid_call_of_a_strict_tool(dialect):
    prompter, chance, checked = speaker(dialect).prompter, random.Random(1), 0
    logits = babbling(prompter)
    for seed in range(60):
        schema = invented(chance, 2) if seed % 3 == 0 else record("a", a=invented(chance, 2))
        options = {"seed": seed, "max_tokens": 120, "chat": QUICK, "strict": True}
        request = ask({"f": schema}, "required", **options)
        try:
            prompter.resolve(request)
        except InvalidRequestError as error:
            assert "the tool 'f'" in str(error)
            continue
        for call in generate(prompter, request, logits).reader.tool_calls:
            assert not fault(schema, call.arguments), (schema, call)
            checked += 1
    assert checked > 25


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_call_that_is_cut_short_is_never_a_call(dialect):
    prompter, request = speaker(dialect).prompter, ask(TOOLS, chat=QUICK)
    ids = say(dialect, written(dialect), request).token_ids
    for count in range(1, len(ids), 3):
        answer = read(prompter, request, ids[:count], FinishReason.LENGTH)
        begun = answer.joined()[2]
        assert answer.finish is FinishReason.LENGTH
        assert answer.calls == expected(dialect)[: max(len(begun) - 1, 0)]


@pytest.mark.parametrize("dialect", ["spelled out", "qwen3.5", "gemma4", "lfm2"])
def test_another_worker_goes_on_in_the_same_way_from_any_token(dialect):
    prompter = speaker(dialect).prompter
    logits, request = babbling(prompter), ask(TOOLS, "required", reasoning_budget=4, max_tokens=60)
    ids = generate(prompter, request, logits).token_ids
    for count in range(1, len(ids), 4):
        assert generate(prompter, request, logits, ids[:count]).token_ids == ids


@pytest.mark.parametrize(
    "wrong",
    [
        '<tool_call>\n{"name": "nowhere", "arguments": {}}\n</tool_call>',
        '<tool_call>{"name": "get", "arguments": {"city": "a"}}</tool_call>',
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "get", "arguments": {"city": "a", "extra": 1}}\n</tool_call>',
        '<tool_call>\n{"name": "get", "arguments": {"city": "a", "city": "b"}}\n</tool_call>',
        '<tool_call>\n{"name": "now", "arguments": {"a": 1}}\n</tool_call> and more',
        "<tool_call>x",
    ],
)
@pytest.mark.parametrize("dialect", ["qwen3", "spelled out"])
def test_a_model_that_wants_a_malformed_call_writes_a_sound_one(dialect, wrong):
    tools = {"get": record("city", city={"enum": ["a", "b"]}, n={"const": 1}), "now": TOOLS["now"]}
    answer = say(dialect, wrong, ask(tools, parallel=False, chat=QUICK))
    [call] = answer.reader.tool_calls
    assert not fault(tools[call.name] | {"additionalProperties": False}, call.arguments)
    assert (answer.text, call.arguments.count("city") <= 1) == ("", True)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_tool_choice_is_kept_to(dialect):
    none = say(dialect, written(dialect), ask(TOOLS, "none", max_tokens=30, chat=QUICK))
    assert none.joined()[2] == []
    named = ask(TOOLS, "required", names=("now",), parallel=False, chat=QUICK, reasoning_budget=0)
    assert say(dialect, "No call.", named).calls == [("now", {})]
    one = say(dialect, written(dialect), ask(TOOLS, parallel=False, chat=QUICK))
    assert one.calls == [("get", ARGUMENTS)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_text_beside_tools_is_free(dialect):
    text = 'a <tool> {"name": "x"} [TOOL é <|tool \n\nend \n'
    answer = say(dialect, text, ask(TOOLS, chat=QUICK))
    assert (answer.text, answer.finish) == (text, FinishReason.STOP)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_with_a_schema_too_the_answer_is_a_call_or_meets_the_schema(dialect):
    schema = Constraint("json_schema", (json.dumps(record("name", name=TEXT)),))
    request, text = ask(TOOLS, constraint=schema, chat=QUICK), '{"name": "get <tool_call>"}'
    assert say(dialect, text, request).joined()[:4] == ("", text, [], FinishReason.STOP)
    assert say(dialect, written(dialect), request).calls == expected(dialect)


@pytest.mark.parametrize("end", ["\n</parameter>", "</parameter>"])
@pytest.mark.parametrize(
    "schema",
    [TEXT, TEXT | {"maxLength": 1000}, TEXT | {"minLength": 2}, {"type": ["string", "null"]}],
)
def test_an_xml_string_ends_with_or_without_a_line_break(schema, end):
    text = f"<tool_call>\n<function=f>\n<parameter=a>\nParis{end}\n</function>\n</tool_call>"
    answer = say("qwen3.5", text, ask({"f": record(a=schema)}, chat=QUICK))
    assert answer.calls == [("f", {"a": "Paris"})]


def test_a_quote_mark_need_not_be_a_special_token():
    dialect = DIALECTS["gemma4"]._replace(specials=())
    request = ask({"f": record(a=TEXT | {"maxLength": 1000})})
    text = f"<|tool_call>call:f{{a:{_Q}a<|b{_Q}}}<tool_call|>"
    assert say(dialect, text, request).calls == [("f", {"a": "a<|b"})]


def test_arguments_come_in_any_order_among_others_and_with_any_escape():
    schema = record("a", a=TEXT, b=WHOLE) | {"additionalProperties": True}
    arguments = {"b": 1, "other": 2, "a": "café 😀"}
    text = _TAGGED % ("f", json.dumps(arguments))
    assert say("qwen3", text, ask({"f": schema}, chat=QUICK)).calls == [("f", arguments)]
    halved = say("qwen3", text.replace("\\ude00", ""), ask({"f": schema}, chat=QUICK))
    assert "\\ud83d\\ud" in halved.joined()[2][0][2].lower()


def test_llama_can_write_other_json_when_no_tool_may_be_called():
    assert say("llama3", '{"name": "Ann"}', ask(TOOLS, "none")).text == '{"name": "Ann"}'


@pytest.mark.parametrize("opening", ['<|python_tag|>{"name"', '\n{"type": "function", "name"'])
def test_llama_has_more_than_one_opening(opening):
    text = opening + ': "now", "parameters": {}}'
    assert say("llama3", text, ask(TOOLS)).calls == [("now", {})]


def test_granite_3_can_spell_its_marker_as_the_real_model_does():
    text = written("granite3").replace("<|tool_call|>", "<tool_call>")
    assert say("granite3", text, ask(TOOLS)).calls == expected("granite3")
    assert "<tool_call>" not in say("granite3", text, ask(TOOLS, "none", max_tokens=30)).text
    thinker = DIALECTS["granite3"]._replace(template="<think> " + DIALECTS["granite3"].template)
    answer = say(thinker, f"<think>Use <tool_call> now.{text}", ask(TOOLS))
    assert (answer.reasoning, answer.calls) == ("Use <tool_call> now.", expected("granite3"))


def test_stop_strings_and_stop_tokens_end_text_but_not_a_call():
    quote = speaker("qwen3").prompter.tokenizer.encode_exactly('"')
    request = ask(TOOLS, stop=("city", "!"), stop_token_ids=tuple(quote), chat=QUICK)
    assert say("qwen3", written("qwen3"), request).calls == expected("qwen3")
    stopped = say("qwen3", "So! " + written("qwen3"), request)
    assert (stopped.text, stopped.calls, stopped.reader.stop_string) == ("So", [], "!")


def test_an_id_follows_from_the_seed_and_the_prompt():
    def first_id(**options):
        request = ask(TOOLS, chat=QUICK | options.pop("chat", {}), **options)
        return say("qwen3", written("qwen3"), request).reader.tool_calls[0].id

    assert first_id() == first_id(cache_prompt=False)
    assert len({first_id(), first_id(seed=1), first_id(chat={"chat_template_kwargs": {}})}) == 3


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (ask({f"t{n}": {} for n in range(4097)}), "4097 tools; the limit is 4096"),
        (ask({"big": {"description": "a" * 10**6}}), "the limit is 1000000"),
        (ask({"a" * 513: {}}), "the limit is 512"),
        (ask(TOOLS, names=("other",)), "tool_choice names 'other'"),
        (ask({}, "required"), "has no tools"),
        (ask(TOOLS, ignore_eos=True), "ignore_eos"),
    ],
)
def test_bad_tools_are_refused(asked, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        speaker("qwen3").prompter.resolve(asked)


def test_a_call_of_a_stand_in_name_reaches_the_client_under_the_tools_own():
    prompter, name = speaker("qwen3").prompter, "search (web)"
    text = _TAGGED % (written_name(name), "{}")
    answer = generate(prompter, ask({name: {}}), wanting(prompter, text))
    assert written_name(name) != name and answer.calls == [(name, {})]
    assert [call[1] for call in answer.joined()[2]] == [name]
