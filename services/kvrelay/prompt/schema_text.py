"""Parses the text of a user's JSON Schema."""

import json
import math
from typing import Any, NoReturn

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.prompt.json_text import without_half_pairs


def parse_schema(text: str) -> dict[str, Any]:
    """Parse the schema. Depth counts every object and array in its JSON."""
    try:
        schema = json.loads(
            without_half_pairs(text), parse_constant=_not_finite, parse_float=_finite
        )
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InvalidRequestError(f"the JSON Schema is not valid JSON: {error}") from None
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"the JSON Schema must be an object, not {shorten(schema)}")
    if is_deeper(schema, limits.MAX_SCHEMA_DEPTH):
        raise _too_deep()
    _check_unicode(schema)
    return schema


def parse_leniently(text: str) -> dict[str, Any]:
    """As JavaScript would mend it: null for infinity, and U+FFFD for half a surrogate pair."""
    try:
        schema = json.loads(
            without_half_pairs(text), parse_constant=lambda _: None, parse_float=_finite_or_none
        )
    except (RecursionError, ValueError):
        schema = None
    if not isinstance(schema, dict):
        raise InvalidRequestError("the JSON Schema is not a JSON object")
    return schema


def is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(is_deeper(item, levels - 1) for item in items)


def _check_unicode(schema: dict[str, Any]) -> None:
    try:
        json.dumps(schema, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(
            "the JSON Schema is not valid Unicode: it holds half a surrogate pair"
        ) from None


def _finite(text: str) -> float:
    return float(text) if math.isfinite(float(text)) else _not_finite(text)


def _finite_or_none(text: str) -> float | None:
    return float(text) if math.isfinite(float(text)) else None


def _not_finite(text: str) -> NoReturn:
    raise ValueError(f"{shorten(text)} is not a finite number")


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError(
        f"the JSON Schema is nested too deeply; the limit is {limits.MAX_SCHEMA_DEPTH} levels"
    )
