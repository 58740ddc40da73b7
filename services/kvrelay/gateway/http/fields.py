"""The base of the request models: every field is used, known to be harmless, or refused by name."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.gateway.http.errors import BadFieldError


class Fields(BaseModel):
    """A JSON object, in which null means the same as leaving a field out."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    # Fields that cannot change an answer, whatever they hold.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Features that kvrelay lacks, with the values that turn them off. Clients often send those.
    switched_off: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.harmless or value in cls.switched_off.get(name, ()):
                continue
            kept[name] = value
            if len(kept) > len(cls.model_fields):
                break  # One of these is unknown already, and each one more is an error to build.
        return kept

    @classmethod
    def from_json(cls, body: bytes | bytearray) -> Self:
        """Raises InvalidRequestError for the first fault, with the path of its field."""
        try:
            return cls.model_validate(_parse_object(body))
        except ValidationError as error:
            faults = error.errors(include_url=False)
        # An unknown field often explains a missing one, as `tool_calls` does a lack of content.
        raise _explain(next((f for f in faults if f["type"] == "extra_forbidden"), faults[0]))


def _parse_object(body: bytes | bytearray) -> dict[str, Any]:
    # Parsed, a body of many tiny values takes thirty times its size, and stalls every stream.
    if sum(map(body.count, (b",", b"[", b"{"))) > limits.MAX_HTTP_JSON_VALUES:
        raise InvalidRequestError(
            f"the body has over {limits.MAX_HTTP_JSON_VALUES} JSON values, which is the limit "
            f"(commas and opening brackets are counted)"
        )
    # A key costs the parser many times what a value does.
    if body.count(b":") > limits.MAX_HTTP_JSON_KEYS:
        raise InvalidRequestError(
            f"the body has over {limits.MAX_HTTP_JSON_KEYS} JSON keys, which is the limit "
            f"(colons are counted)"
        )
    try:
        parsed = json.loads(body)
    except RecursionError:
        raise InvalidRequestError("the body is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return parsed


def _explain(fault: Mapping[str, Any]) -> BadFieldError:
    steps = (
        f"[{s}]" if isinstance(s, int) else f".{shorten(s).strip(chr(39))}" for s in fault["loc"]
    )
    path = "".join(steps).removeprefix(".") or "the body"
    match fault["type"]:
        case "extra_forbidden":
            return BadFieldError(path, f"{path} is not supported")
        case "missing":
            return BadFieldError(path, f"{path} is required")
        case "too_long":
            count, limit = len(fault["input"]), fault["ctx"]["max_length"]
            return BadFieldError(path, f"{path} has {count} entries; the limit is {limit}")
        case "value_error":
            return BadFieldError(path, str(fault["ctx"]["error"]))
        case "model_type":
            return BadFieldError(path, f"{path} must be an object")
    value = fault["input"]
    got = type(value).__name__ if isinstance(value, list | dict) else shorten(value)
    return BadFieldError(path, f"{path}: {fault['msg']}; got {got}")
