"""Seeded random schemas, whose answers jsonschema judges."""

import json
import random

from benchmarks.schemas import fault, walk
from kvrelay.core.errors import InvalidRequestError
from tests.support.schemas import (
    allows,
    compiled,
)


def test_a_range_holds_exactly_its_numbers():
    chance = random.Random(0)
    points = ["0", "1", "9", "10", "99", "100", "0.05", "0.5", "0.55", "9.99", "10.01", "109.5"]
    points += [f"-{point}" for point in points[1:]]
    for _ in range(80):
        low, high = sorted(map(json.loads, chance.sample(points, 2)))
        schema = {
            "type": chance.choice(["number", "integer"]),
            chance.choice(["minimum", "exclusiveMinimum", "neither"]): low,
            chance.choice(["maximum", "exclusiveMaximum", "neither"]): high,
        }
        matcher = compiled({"anyOf": [schema, {"type": "null"}]})
        for point in points:
            assert allows(matcher, point) == (not fault(schema, point)), (schema, point)


def invented(chance, depth):
    """A schema of a few keywords, over so few names and values that they often collide."""
    pick = chance.choice
    values = [None, True, 0, 1, 2.5, "", "a", "ab", [], [1], {}, {"a": 1}]
    patterns = ["^a", "b$", "^[ab]+$", "a|^c", r"\W", "(?=a)"]
    sizes = ["minLength", "maxLength", "minItems", "maxItems", "maxProperties"]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = [
        lambda: {"type": pick(["boolean", "integer", "number", "string", "array", "object"])},
        lambda: {"enum": chance.sample(values, 3)},
        lambda: {pick(bounds): pick([-1, 0, 1, 2.5])},
        lambda: {pick(sizes): pick([0, 1, 2])},
        lambda: {"pattern": pick(patterns)},
        lambda: {"required": [pick("abc")]},
    ]

    def part():
        return invented(chance, depth - 1)

    nested = [
        lambda: {pick(["allOf", "anyOf", "oneOf", "oneOf", "prefixItems"]): [part(), part()]},
        lambda: {pick(["not", "not", "items", "contains", "propertyNames"]): part()},
        lambda: {"if": part(), pick(["then", "else"]): part()},
        lambda: {"properties": {pick("abc"): part()}},
        lambda: {"patternProperties": {pick(patterns): part()}, "additionalProperties": part()},
        lambda: {"dependentSchemas": {pick("abc"): part()}},
    ]
    chosen = chance.sample(makers + nested * 2 * (depth > 0), chance.randint(1, 3))
    return {keyword: value for make in chosen for keyword, value in make().items()}


def test_no_mixture_of_keywords_gives_an_invalid_answer():
    chance, checked = random.Random(0), 0
    for _ in range(200):
        schema = invented(chance, 2)
        try:
            matcher = compiled(schema)
        except InvalidRequestError:
            continue
        for text in filter(None, (walk(matcher, chance) for _ in range(6))):
            assert not fault(schema, text), (schema, text)
            checked += 1
    assert checked > 1000
