"""From the text of a user's JSON Schema to a grammar that llguidance can run."""

import json
import math
from typing import Any, NoReturn

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.prompt.grammar.schema.expansion import too_complex
from kvrelay.prompt.grammar.schema.reading import read_schema
from kvrelay.prompt.grammar.schema.writing import Writer


def schema_grammar(text: str) -> str:
    """The same text gives the same grammar in every process. Raises InvalidRequestError."""
    schema = parse_schema(text)
    try:
        lark = Writer().lark(read_schema(schema))
    except RecursionError:
        raise too_complex() from None
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_lark(lark)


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
    _check_unicode(schema)
    return schema


def _check_depth(value: Any, depth: int) -> None:
    if not isinstance(value, dict | list):
        return
    if depth > limits.MAX_SCHEMA_DEPTH:
        raise _too_deep()
    for item in value.values() if isinstance(value, dict) else value:
        _check_depth(item, depth + 1)


def _check_unicode(schema: dict[str, Any]) -> None:
    try:
        json.dumps(schema, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(
            "the JSON Schema is not valid Unicode: it holds half a surrogate pair"
        ) from None


def _finite(text: str) -> float:
    return float(text) if math.isfinite(float(text)) else _not_finite(text)


def _not_finite(text: str) -> NoReturn:
    raise ValueError(f"{shorten(text)} is not a finite number")


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError(
        f"the JSON Schema is nested too deeply; the limit is {limits.MAX_SCHEMA_DEPTH} levels"
    )
