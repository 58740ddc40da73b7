"""Small JSON Schemas, and ways to try the grammar of one."""

import json
import random

from benchmarks.schemas import compile_schema, walk

TEXT, WHOLE, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
SET = {"type": "array", "items": TEXT, "uniqueItems": True}
CLOSED = {"additionalProperties": False}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def compiled(schema):
    return compile_schema(json.dumps(schema))


def answers(schema, count=25):
    matcher, chance = compiled(schema), random.Random(0)
    found = [walk(matcher, chance) for _ in range(count)]
    assert None not in found
    return found


def allows(matcher, text):
    matcher, data = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()
