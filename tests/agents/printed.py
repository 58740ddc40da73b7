"""Feeds the calls that a template prints back through the grammar and the parser.

For a folder of published templates: python -m tests.agents.printed DIR
"""

import json
import sys
from pathlib import Path

import numpy as np

from kvrelay.core.job import FinishReason, Token
from kvrelay.grammar.tool_calls.formats import format_named
from kvrelay.output.reader import AnswerReader
from tests.agents.answers import ask
from tests.agents.dialects import Dialect, speaker
from tests.agents.templates import _SPECIAL
from tests.support.schemas import NUMBER, TEXT, WHOLE, record

NULL, FLAG = {"type": "null"}, {"type": "boolean"}
LIST, MAP = {"type": "array"}, {"type": "object"}
_TEXTS = [
    *["", " a ", "\nb\n", "it's 'so'.", 'say "so"', "é日😀\xa0", "\t\r\x1b\x7f", r"\d C:\users"],
    *["a, b) c=d: {e} [f]", "</tool_call> </param", "[draft] a", "{{ a }}", "null\nx", "5 m"],
]
_NUMBERS = [0, -7, 12345678901234567890, 2.5, 1.0, -1e-07, 1.5e22]
_NESTED = [
    *[[], {}, [[], {}], [None, True, False, -1.5], {"a": {"b": [None, True]}}],
    *[["", "it's", 'a "b"\n\\', "'\"", "é\xa0"], {"a b": 1, "é/x-y": "", "0": {}}],
]
# A schema, and values of it. Without quotes "5" and 5 are one text, so no union lists both.
VALUES = {
    "text": (TEXT, [*_TEXTS, "5", "null", "True", "[1]", '{"a": 1}']),
    "bounded": (TEXT | {"minLength": 1, "maxLength": 20}, ["it's", 'a "b"\n', "5"]),
    "long": (TEXT | {"maxLength": 65535}, ["it's", ""]),
    "untyped": ({}, [*_TEXTS, *_NUMBERS, *_NESTED, None, True, False, "[1] a", "[NaN]", "007"]),
    "number": (NUMBER, _NUMBERS),
    "rate": (NUMBER | {"minimum": 0, "maximum": 1}, [0, 1, 0.5, 1e-05, 2.5e-12]),
    "debt": (NUMBER | {"exclusiveMaximum": 0}, [-1, -1e-05, -1e16]),
    "flag": (FLAG, [True, False]),
    "nothing": (NULL, [None]),
    "list": (LIST, [it for it in _NESTED if isinstance(it, list)]),
    "map": (MAP, [it for it in _NESTED if isinstance(it, dict)]),
    "listed": ({"enum": ["a", "it's", "", "7", 5, 1e-05, True, None, [1], {"a": 1}]}, None),
    "text or null": ({"type": ["string", "null"]}, [None, "a", "", "nullable", "5", "true"]),
    "nullable": (TEXT | {"nullable": True}, [None, "a"]),
    "text or whole": ({"type": ["string", "integer"]}, [5, -3, "a", "5.5", "1.0", "1e5", "None"]),
    "text or count": ({"anyOf": [TEXT, WHOLE | {"minimum": 1}]}, [5, "0", "-1"]),
    "text or flag": ({"type": ["string", "boolean"]}, [True, False, "Truest", "5"]),
    "text or texts": (
        {"anyOf": [TEXT, LIST | {"items": TEXT}]},
        [[], ["a", "b"], "a", "[a-z]*", "[1] a", "{a}"],
    ),
    "text or map": ({"oneOf": [TEXT, record(a=WHOLE)]}, [{}, {"a": 1}, "{a}", "[1]"]),
    "date or null": ({"anyOf": [TEXT | {"format": "date"}, NULL]}, [None, "2024-02-29"]),
    "auto or even": ({"anyOf": [{"const": "auto"}, WHOLE | {"multipleOf": 2}]}, ["auto", 8]),
    "text or even": ({"anyOf": [TEXT, WHOLE | {"multipleOf": 2}]}, [8, "7"]),
    "whole or null": ({"type": ["integer", "null"]}, [5, None]),
    "host": (TEXT | {"format": "hostname"}, ["a-bucket-with-quite-a-long-name.s3.a.b.c.example"]),
    "og:title": (record(**{"a": FLAG, "a:b": WHOLE, "c>d": TEXT}), [{"a": True, "a:b": 1}]),
    "a>b[]": (TEXT, ["a"]),
}
SCHEMA = record(**{name: schema for name, (schema, _) in VALUES.items()})
ARGUMENTS = [
    {name: value} for name, (schema, values) in VALUES.items() for value in values or schema["enum"]
]


def printed(dialect, calls):
    """From the opening marker on. Where the template prints no calls, kvrelay does."""
    prompter, reference = speaker(dialect)
    format = format_named(prompter.tool_format)
    if "tool_calls" not in reference.chat_template:
        return format.write(calls)
    made = [
        {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "", "tool_calls": made},
    ]
    function = {"name": "f", "description": "", "parameters": record()}
    tools = [{"type": "function", "function": function}]
    text = reference.apply_chat_template(messages, tools, tokenize=False).partition("QUESTION")[2]
    return text[text.index(format.openings[0].marker) :]


class Listener:
    """Takes calls of one set of tools as a model's own, with every token held to the mask."""

    def __init__(self, dialect, schemas, parallel=False, **options):
        self._dialect, self._prompter = dialect, speaker(dialect).prompter
        self._request = ask(schemas, parallel=parallel, **options)
        # What the template makes of the tools is no part of this.
        self._job = self._prompter.resolve(self._request, self._prompter.prompt("Hi"))

    def hears(self, *calls):
        """The calls that reach the client, or None if the grammar would have changed them."""
        prompter, reference = speaker(self._dialect)
        text = printed(self._dialect, calls)
        processor = prompter.grammars.logits_processor(self._job)
        reader, eos = (
            AnswerReader(prompter, self._request, self._job),
            prompter.tokenizer.eos_ids[0],
        )
        for token_id in [*reference.encode(text, add_special_tokens=False), None]:
            processor.mask(logits := np.zeros(prompter.vocab_size, np.float32))
            if token_id is None or logits[token_id]:
                break
            processor.advance(token_id)
            reader.read(Token(token_id))
            if processor.ended:
                break
        if not processor.ended and logits[eos]:
            return None
        reader.read(Token(eos, FinishReason.STOP))
        return [(call.name, json.loads(call.arguments)) for call in reader.tool_calls]

    def takes(self, arguments, name="f"):
        """Whether just these arguments arrive. Python's == would not tell 1 from true."""
        heard = self.hears((name, arguments))
        return json.dumps(heard, sort_keys=True) == json.dumps([(name, arguments)], sort_keys=True)


def main():
    for path in sorted(Path(sys.argv[1]).rglob("*.jinja")):
        template = path.read_text()
        dialect = Dialect("", template, tuple(sorted(set(_SPECIAL.findall(template)))))
        if (format := speaker(dialect).prompter.tool_format) == "plain":
            continue
        listener = Listener(dialect, {"f": SCHEMA})
        lost = [it for it in ARGUMENTS if not listener.takes(it)]
        most = 1 if format_named(format).between is None else 2
        calls = [("f", {"text": "a", "flag": True}), ("f", {})][:most]
        several = Listener(dialect, {"f": SCHEMA}, parallel=True).hears(*calls) == calls
        print(f"{path.stem}: {format}: {len(lost)} of {len(ARGUMENTS)} lost", *lost[:8], end="")
        print("" if several else ", and a list of calls")


if __name__ == "__main__":
    main()
