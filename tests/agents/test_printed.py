"""Each format reads back what its template prints, for every kind of value."""

import pytest

from tests.agents.answers import ask
from tests.agents.dialects import ALL_DIALECTS
from tests.agents.printed import ARGUMENTS, SCHEMA, Listener
from tests.agents.test_calls import QUICK, say
from tests.support.schemas import NUMBER, TEXT, WHOLE, record


def changed(dialect, old, new):
    found = ALL_DIALECTS[dialect]
    assert old in found.template
    return found._replace(template=found.template.replace(old, new))


# Ways in which published templates differ from the usual one of their family.
QUIRKS = {
    "None and True": changed("gemma4", "{{ v | tojson }}", "{{ v }}"),
    "unescaped quotes": changed(
        "lfm2.5",
        "{{ ([v] | string)[1:-1] }}",
        """{{ "'" + v + "'" if v is string else v | tojson if v is mapping else v }}""",
    ),
    "id after the name": changed("ministral", "[ARGS]{{", "[CALL_ID]{{ c.id }}[ARGS]{{"),
    "id after the arguments": changed(
        "nemo", "| list | tojson", """| list | tojson | replace('}}', '}, "id": "a1b2c3d4e"}')"""
    ),
    "a line break after each call": changed("qwen3.5", "</tool_call>", "</tool_call>{{ '\n' }}"),
}
EVERY = ALL_DIALECTS | QUIRKS
_NOTATIONS = ("qwen3", "qwen3.5", "lfm3", "gemma4", "None and True", "unescaped quotes")


@pytest.mark.parametrize(
    "name",
    [
        *_NOTATIONS,
        *(pytest.param(it, marks=pytest.mark.slow) for it in ("lfm2", "lfm2.5", "llama3")),
    ],
)
def test_every_kind_of_value_is_read_back(name):
    listener = Listener(QUIRKS.get(name, name), {"f": SCHEMA}, strict=True)
    assert [it for it in ARGUMENTS if not listener.takes(it)] == []


@pytest.mark.parametrize("name", EVERY)
def test_a_list_of_calls_is_read_back(name):
    calls = [("f", {"a": "x", "b": [1]}), ("g", {})][: 1 if name == "llama3" else 2]
    listener = Listener(QUIRKS.get(name, name), {"f": record(a=TEXT, b={}), "g": {}}, parallel=True)
    assert listener.hears(*calls) == calls


def element(text, schema):
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</function>\n</tool_call>"
    return say("qwen3.5", call, ask({"f": record(a=schema)}, chat=QUICK)).calls


@pytest.mark.parametrize("schema", [{}, WHOLE, {"type": ["string", "integer"]}])
def test_a_bare_number_ends_without_its_line_break_too(schema):
    assert element("5</parameter>", schema) == [("f", {"a": 5})]


@pytest.mark.parametrize("text", ["[1, 2", "[1] [2]", "{1: 2}", r'["\ud83d"]', r"['\U00110000']"])
def test_untyped_text_that_is_not_quite_a_literal_is_a_string(text):
    assert element(f"{text}\n</parameter>", {}) == [("f", {"a": text})]


def test_a_model_that_indents_a_list_is_not_left_in_a_string():
    schema = {"type": ["string", "array"], "items": {"const": "a"}, "maxItems": 1}
    answer = say(
        "qwen3.5",
        '<tool_call>\n<function=f>\n<parameter=a>\n[\n  "a"\n]',
        ask({"f": record(a=schema)}, max_tokens=40, chat=QUICK),
    )
    assert "[\\n" not in answer.joined()[2][0][2]


def test_a_multiple_beside_a_string_with_rules_can_end():
    schema = {"type": ["string", "integer"], "minLength": 2, "multipleOf": 2}
    assert element("4\n</parameter>", schema) == [("f", {"a": 4})]


def test_a_tag_says_whether_a_bare_value_is_a_string():
    shapes = [record("kind", "r", kind={"const": n}, r=r) for n, r in (("a", NUMBER), ("b", TEXT))]
    listener = Listener("qwen3.5", {"f": {"oneOf": shapes}})
    assert listener.takes({"kind": "a", "r": 5})
    assert listener.takes({"kind": "b", "r": "5"})


def test_an_exponent_keeps_to_the_bounds():
    listener = Listener("qwen3", {"f": record(a=NUMBER | {"minimum": 1e-06, "maximum": 1e17})})
    taken = [it for it in (9e-07, 1e-06, -1e-05, 9.9e16, 2e17, 1e100) if listener.takes({"a": it})]
    assert taken == [1e-06, 9.9e16]
