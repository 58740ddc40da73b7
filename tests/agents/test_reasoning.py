"""A thought apart from the answer, its switch and its budget."""

import json
import random
import shutil
from dataclasses import replace

import pytest

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.job import FinishReason
from kvrelay.core.request import Chat, Message
from kvrelay.core.sampling import Constraint
from kvrelay.prompt.prompter import Prompter
from tests.agents.answers import ask, babbling, cut_anew, generate, read
from tests.agents.dialects import speaker
from tests.agents.test_calls import TOOLS, expected, say, written
from tests.support.schemas import WHOLE, record

# What a model writes before and after its thought. One template has opened it already.
AROUND = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "spelled out": ("<think>\n", "\n</think>\n\n"),
    "qwen3.5": ("", "\n</think>\n\n"),
    "ministral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
}
THOUGHT = "First é, then </thin air.\n\nSo <tool_call> STOP"
SCHEMA = Constraint("json_schema", (json.dumps(record("n", n=WHOLE) | {"maxProperties": 1}),))
each_dialect = pytest.mark.parametrize("dialect", AROUND)


def thinking(dialect, then):
    return THOUGHT.join(AROUND[dialect]) + then


@each_dialect
def test_a_thought_is_kept_apart_in_any_chunking(dialect):
    prompter, request, chance = speaker(dialect).prompter, ask(stop=("STOP",)), random.Random(0)
    answer = say(dialect, thinking(dialect, "It is <think> 4."), request)
    assert (answer.reasoning, answer.text) == (THOUGHT, "It is <think> 4.")
    assert sum(bool(delta.reasoning) for delta in answer.deltas) > 10
    assert 10 < answer.reader.reasoning_tokens < len(answer.token_ids) - 3
    for _ in range(20):
        again = read(prompter, request, cut_anew(prompter, answer.token_ids, chance))
        assert again.joined() == answer.joined()


@each_dialect
def test_an_inline_thought_stays_in_the_text(dialect):
    tokenizer = speaker(dialect).prompter.tokenizer
    for budget in None, 300:
        request = ask(inline_reasoning=True, reasoning_budget=budget)
        answer = say(dialect, thinking(dialect, "4"), request)
        assert (answer.reasoning, answer.text) == ("", tokenizer.decode(answer.token_ids))
        assert THOUGHT in answer.text


@each_dialect
def test_a_schema_and_a_required_call_start_after_the_thought(dialect):
    shaped = say(dialect, thinking(dialect, '{"n": 4}'), ask(constraint=SCHEMA))
    assert (shaped.reasoning, shaped.text) == (THOUGHT, '{"n": 4}')
    forced = say(dialect, thinking(dialect, "Four."), ask(constraint=SCHEMA))
    assert (forced.reasoning, list(json.loads(forced.text))) == (THOUGHT, ["n"])
    called = say(dialect, thinking(dialect, written(dialect)), ask(TOOLS, "required"))
    assert (called.reasoning, called.text, called.calls) == (THOUGHT, "", expected(dialect))


@pytest.mark.parametrize("options", [{}, {"mode": "required"}, {"constraint": SCHEMA}])
@pytest.mark.parametrize("dialect", [*AROUND, "lfm3", "lfm2.5"])
def test_a_call_ends_a_thought_that_was_left_open(dialect, options):
    opening = AROUND[dialect][0] if dialect in AROUND else "<think>" * (dialect == "lfm2.5")
    prompter, request, chance = speaker(dialect).prompter, ask(TOOLS, **options), random.Random(0)
    answer = say(dialect, f"{opening}{THOUGHT}\n\n{written(dialect)}", request)
    assert (answer.reasoning, answer.text, answer.calls) == (THOUGHT, "", expected(dialect))
    assert answer.finish is FinishReason.TOOL_CALLS
    for _ in range(3):
        again = read(prompter, request, cut_anew(prompter, answer.token_ids, chance))
        assert again.joined() == answer.joined()


@pytest.mark.parametrize("dialect", ["qwen3", "spelled out"])
@pytest.mark.parametrize("wrong", ['\n{"name": "nowhere"}', "\n\nx"])
def test_a_call_that_ends_a_thought_is_held_to_the_grammar(dialect, wrong):
    request = ask({"now": TOOLS["now"]}, parallel=False)
    answer = say(dialect, f"<think>So.<tool_call>{wrong}", request)
    assert (answer.reasoning, answer.calls) == ("So.", [("now", {})])


def test_a_call_stays_in_the_thought_when_no_tool_may_be_called():
    answer = say("qwen3.5", f"{written('qwen3.5')}</think>No.", ask(TOOLS, "none"))
    assert (answer.reasoning, answer.text) == (written("qwen3.5"), "No.")


@each_dialect
def test_a_constraints_own_line_breaks_are_kept(dialect):
    prompter = speaker(dialect).prompter
    for seed in range(20):
        choices = Constraint("choices", ("\n\nx", "\na", "<", "<th", " b"))
        request = ask(constraint=choices, seed=seed, reasoning_budget=3)
        assert generate(prompter, request, babbling(prompter)).text in choices.values


@each_dialect
@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_budget_closes_the_thought_and_the_answer_goes_on(dialect, budget):
    whole = say(dialect, thinking(dialect, "4"), ask())
    answer = say(dialect, thinking(dialect, "4"), ask(constraint=SCHEMA, reasoning_budget=budget))
    assert answer.reader.reasoning_tokens == budget
    assert whole.reasoning.startswith(answer.reasoning)
    assert answer.finish is FinishReason.STOP
    assert list(json.loads(answer.text)) == ["n"]


@each_dialect
def test_a_budget_that_is_not_reached_changes_no_token(dialect):
    prompter = speaker(dialect).prompter
    for seed in range(10):
        free, bound = (ask(seed=seed, max_tokens=40, reasoning_budget=it) for it in (None, 41))
        ids = [generate(prompter, it, babbling(prompter)).token_ids for it in (free, bound)]
        assert ids[0] == ids[1]


def test_a_thought_that_is_cut_short_is_still_reasoning():
    answer = say("qwen3", thinking("qwen3", "4"), ask(max_tokens=6))
    assert (answer.text, answer.finish) == ("", FinishReason.LENGTH)
    assert answer.reasoning and THOUGHT.startswith(answer.reasoning)


@pytest.mark.parametrize(
    ("chat", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"}, True),
    ],
)
def test_the_switch(chat, thinks):
    answer = say("qwen3.5", "So", ask(chat=chat))
    assert (answer.reasoning, answer.text) == (("So", "") if thinks else ("", "So"))


def test_a_template_with_no_switch_has_its_thought_closed_at_once():
    answer = say("ministral", thinking("ministral", "4"), ask(chat={"reasoning_effort": "none"}))
    assert (answer.reasoning, answer.reader.reasoning_tokens) == ("", 0)


@pytest.mark.parametrize(("begun", "parts"), [("<think>a", ("b", "c")), ("So", ("", "b</think>c"))])
def test_a_continued_message_can_be_inside_its_thought(begun, parts):
    messages = (Message("user", ("Hi",)), Message("assistant", (begun,)))
    answer = say("qwen3", "b</think>c", replace(ask(), input=Chat(messages, True)))
    assert (answer.reasoning, answer.text) == parts


def test_a_model_that_does_not_reason_takes_the_options_and_keeps_its_text():
    request = ask(chat={"reasoning_effort": "high"}, reasoning_budget=1)
    assert say("llama3", "<think>a b</think>c", request).text == "<think>a b</think>c"


@pytest.mark.parametrize(
    ("asked", "cause"),
    [(ask(reasoning_budget=-1), "budget"), (ask(chat={"reasoning_effort": "lots"}), "'lots'")],
)
def test_bad_options_are_refused(asked, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        speaker("qwen3").prompter.resolve(asked)


def test_a_llama_has_its_thought_apart_unless_it_is_asked_inline(model_of, exported, tmp_path):
    source = shutil.copytree(model_of("llama"), tmp_path / "model")
    (source / "chat_template.jinja").write_text(template := "{{ messages[0].content }}<think>")
    bundle = exported(source, "eager")
    own, custom = Prompter.from_bundle(bundle), Prompter.from_bundle(bundle, chat_template=template)

    def text_of(prompter, **options):
        return read(prompter, ask(**options), own.tokenizer.encode_exactly("a</think>b")).text

    assert text_of(own) == text_of(custom) == "b"
    assert text_of(own, inline_reasoning=True) == "a</think>b"
