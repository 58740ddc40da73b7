"""Vets a user's JSON Schema, so that no part of it is ever ignored."""

import json
import math
from collections.abc import Iterator
from typing import Any, NoReturn

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten

_ONE_SCHEMA = frozenset({"items", "additionalItems", "additionalProperties"})
_SCHEMA_LISTS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
_SCHEMA_MAPS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_RULES = frozenset(
    {"type", "enum", "const", "$ref", "required", "pattern", "format", "multipleOf"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
    | {"minItems", "maxItems", "minProperties", "maxProperties"}
)
# These say nothing about which values are valid. Pydantic adds `discriminator` beside a `oneOf`.
_NOTES = frozenset(
    {"$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples"}
    | {"deprecated", "readOnly", "writeOnly", "contentMediaType", "contentEncoding"}
    | {"discriminator"}
)
_SUPPORTED = _ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | _RULES | _NOTES


def parse_schema(text: str) -> dict[str, Any]:
    """Parse the schema. Depth counts every object and array in its JSON."""
    try:
        schema = json.loads(text, parse_constant=_not_finite, parse_float=_finite)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InvalidRequestError(f"the JSON Schema is not valid JSON: {error}") from None
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"the JSON Schema must be an object, not {shorten(schema)}")
    _check_depth(schema, 1)
    _check_keywords(schema)
    return schema


def _check_depth(value: Any, depth: int) -> None:
    if not isinstance(value, dict | list):
        return
    if depth > limits.MAX_SCHEMA_DEPTH:
        raise _too_deep()
    for item in value.values() if isinstance(value, dict) else value:
        _check_depth(item, depth + 1)


def _check_keywords(schema: Any) -> None:
    if not isinstance(schema, dict):
        return
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]  # the default, which asks for nothing
    for keyword in schema:
        # By custom `x-` marks a note, but llguidance would take `x-guidance` as its own options.
        is_note = keyword.startswith("x-") and keyword != "x-guidance"
        if keyword not in _SUPPORTED and not is_note:
            raise InvalidRequestError(
                f"the JSON Schema keyword {shorten(keyword)} is not supported"
            )
    if not str(schema.get("$ref", "#")).startswith("#"):
        raise InvalidRequestError(
            f"a $ref must point inside the JSON Schema, not to {shorten(schema['$ref'])}"
        )
    for child in _children(schema):
        _check_keywords(child)


def _children(schema: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            yield from value.values()
        elif keyword in _ONE_SCHEMA or keyword in _SCHEMA_LISTS:
            yield from value if isinstance(value, list) else [value]


def _finite(text: str) -> float:
    return float(text) if math.isfinite(float(text)) else _not_finite(text)


def _not_finite(text: str) -> NoReturn:
    raise ValueError(f"{shorten(text)} is not a finite number")


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError(
        f"the JSON Schema is nested too deeply; the limit is {limits.MAX_SCHEMA_DEPTH} levels"
    )
