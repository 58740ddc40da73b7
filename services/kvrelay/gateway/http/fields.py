"""The base classes and validators of request bodies, for every HTTP API.

Each field of a body is used, ignored because it cannot change the answer, or refused by name.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    create_model,
    model_validator,
)

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, PromptTooLongError, shorten
from kvrelay.core.receipt import Receipt
from kvrelay.core.sampling import NUMBER_OPTIONS, fresh_seed, int_if_whole, numbers_of
from kvrelay.core.validation import check_limit
from kvrelay.gateway.account import Target
from kvrelay.gateway.http.encoding import json_text, whole_characters
from kvrelay.gateway.http.errors import BadFieldError

OffValues = Mapping[str, tuple[object, ...]]
OtherNames = Mapping[str, tuple[str, ...]]


_LOW_TIERS = "flex", "batch"


class _Unsupported(NamedTuple):
    """Replaces an unsupported field's value, so that the error can say what to send instead."""

    off: tuple[object, ...]


class Fields(BaseModel):
    """A JSON object in a request. A null is the same as an absent field, and 4.0 the same as 4."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    # Fields that cannot change an answer, whatever they hold.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # Features that kvrelay lacks, with the values that turn them off. Clients often send those.
    off_values: ClassVar[OffValues] = {}
    # Features that kvrelay lacks and that have no "off" value. Only null is accepted.
    unsupported_fields: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def allows_extra(cls, given: Mapping[str, Any]) -> bool:
        """Whether unknown fields are the client's own data, to be ignored and not refused."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _drop_fields_without_effect(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept: dict[str, Any] = {}
        fields, allows_extra = cls.model_fields, cls.allows_extra(given)
        ignored = cls.ignored_fields | cls._second_spellings(given)
        for name, value in given.items():
            if value is None or name in ignored or value in cls.off_values.get(name, ()):
                continue
            if name not in fields and (name in cls.off_values or name in cls.unsupported_fields):
                kept[name] = _Unsupported(cls.off_values.get(name, ()))
            elif name in fields or not allows_extra:
                kept[name] = int_if_whole(value)
            if len(kept) > len(fields):
                break  # One of these is unknown already, and each one more is an error to build.
        return kept

    @classmethod
    def _second_spellings(cls, given: Mapping[str, Any]) -> set[str]:
        """The aliases that repeat a field's value. Pydantic would refuse them as unknown."""
        repeats: set[str] = set()
        for field in cls.model_fields.values():
            if isinstance(alias := field.validation_alias, AliasChoices):
                names = [n for n in map(str, alias.choices) if given.get(n) is not None]
                if any(given[name] != given[names[0]] for name in names[1:]):
                    raise ValueError(f"{' and '.join(names)} disagree; give only one")
                repeats.update(names[1:])
        return repeats

    @classmethod
    def from_json(cls, body: bytes | bytearray) -> Self:
        return cls.from_object(parse_object(body))

    @classmethod
    def from_object(cls, given: dict[str, Any]) -> Self:
        """Raises InvalidRequestError for the first fault, with the path of its field."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = error.errors(include_url=False)
        # An unknown field often explains a missing one, as `tool_calls` does a lack of content.
        raise _explain(next((f for f in faults if f["type"] == "extra_forbidden"), faults[0]))


class Body(Fields):
    """A request's whole body. `priority` is vLLM's, in which a higher number comes later."""

    model: str = ""
    priority: int = 0
    service_tier: str = ""

    def target(self) -> Target:
        return Target(self.model, self.priority > 0 or self.service_tier in _LOW_TIERS)


class OpenFields(Fields):
    """An object that ignores unknown fields, such as a message that clients add their data to."""

    # For each field, its names in other APIs. If the field is empty and one of those is set, the
    # request is refused, since ignoring it would drop content.
    other_names: ClassVar[OtherNames] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_misnamed(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for field, names in cls.other_names.items():
            held = [name for name in names if given.get(name) not in (None, "", [], {})]
            if held and not given.get(field) and held[0] != field:
                raise ValueError(f"{held[0]} is not supported here; send it as {field}")
        return given

    @classmethod
    def allows_extra(cls, given: Mapping[str, Any]) -> bool:
        return True


def by_type(
    what: str,
    kinds: Mapping[str, type[Fields]],
    default: str,
    other: Callable[[str], type[Fields] | None] = lambda kind: None,
) -> PlainValidator:
    """A validator that picks a model from `kinds` by the object's `type`.

    Unlike Pydantic's tagged union, it keeps the tag out of an error's path. `other` gives the model
    for a type that is not in `kinds`, or None to refuse it.
    """

    def validate(given: Any) -> Fields:
        kind = (given.get("type") if isinstance(given, dict) else None) or default
        if not (isinstance(kind, str) and (model := kinds.get(kind) or other(kind))):
            raise ValueError(
                f"{what} of type {shorten(kind)} is not supported; the types are {', '.join(kinds)}"
            )
        return model.model_validate(given)

    return PlainValidator(validate)


def string_as(expand: Callable[[str], Any]) -> BeforeValidator:
    """Accept a bare string as shorthand for `expand(string)`, such as "END" for ["END"]."""
    return BeforeValidator(lambda given: expand(given) if isinstance(given, str) else given)


def agreed(spellings: dict[str, Any], default: Any) -> Any:
    """The value of an option that has several names. Raises BadFieldError if they disagree."""
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        raise BadFieldError(next(iter(given)), f"{' and '.join(given)} disagree; give only one")
    return next(iter(given.values()), default)


def entries_in(objects: list[Any], name: str) -> int:
    """The total length of the lists under `name` in `objects`, which are not yet validated."""
    found = (each.get(name) for each in objects if isinstance(each, dict))
    return sum(len(each) for each in found if isinstance(each, list))


def parse_object(body: bytes | bytearray) -> dict[str, Any]:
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
        parsed = _well_formed(body)
    except RecursionError:
        raise InvalidRequestError("the body is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return parsed


def _well_formed(body: bytes | bytearray) -> Any:
    """Parse JSON, with U+FFFD for a lone surrogate, as JavaScript leaves when it cuts an emoji."""
    parsed = json.loads(body)
    # Skip the repair unless the body may hold a surrogate: escaped, in UTF-8, or in UTF-16.
    if not any(sign in body for sign in (b"\\ud", b"\\uD", b"\xed", b"\0")):
        return parsed
    text = json.dumps(parsed, ensure_ascii=False)
    return parsed if (mended := whole_characters(text)) == text else json.loads(mended)


def _explain(fault: Mapping[str, Any]) -> InvalidRequestError:
    path = _path(fault["loc"])
    match fault["type"]:
        case "extra_forbidden" if isinstance(fault["input"], _Unsupported):
            ways = ["leave it out", *(f"send {json.dumps(v)}" for v in fault["input"].off[:1])]
            return BadFieldError(path, f"{path} is not supported; {', or '.join(ways)}")
        case "extra_forbidden":
            *place, name = fault["loc"]
            return BadFieldError(path, f"{shorten(name)} is not supported in {_path(place)}")
        case "missing":
            return BadFieldError(path, f"{path} is required")
        case "too_long":
            count, limit = len(fault["input"]), fault["ctx"]["max_length"]
            return BadFieldError(path, f"{path} has {count} entries; the limit is {limit}")
        case "value_error" if isinstance(error := fault["ctx"]["error"], PromptTooLongError):
            return error
        case "value_error":
            return BadFieldError(path, str(fault["ctx"]["error"]))
        case "model_type":
            return BadFieldError(path, f"{path} must be an object")
    value = fault["input"]
    got = type(value).__name__ if isinstance(value, list | dict) else shorten(value)
    return BadFieldError(path, f"{path}: {fault['msg']}; got {got}")


def _path(steps: Sequence[str | int]) -> str:
    names = (f"[{s}]" if isinstance(s, int) else f".{shorten(s).strip(chr(39))}" for s in steps)
    return "".join(names).removeprefix(".") or "the body"


_NUMBERS: dict[str, Any] = {each.name: (each.type, each.default) for each in NUMBER_OPTIONS}
_NumberFields: Any = create_model("_NumberFields", __base__=Body, **_NUMBERS)


def _receipt(given: Any) -> Receipt | None:
    return None if given == "" else Receipt.parse(given)


class SamplingFields(_NumberFields):  # type: ignore[misc]
    """The numeric sampling options and the receipt, which every API takes under the same names."""

    receipt: Annotated[Receipt | None, PlainValidator(_receipt)] = None

    def _numbers(self) -> dict[str, Any]:
        numbers = numbers_of(self)
        if self.top_k == -1:  # other servers' way to write "all"
            numbers["top_k"] = 0
        if self.seed in (None, -1):  # all n answers share it, and a stream's first event has it
            numbers["seed"] = self.receipt.seed if self.receipt else fresh_seed()
        elif -(2**63) <= self.seed < 0:  # OpenAI's seeds are signed
            numbers["seed"] += 2**64
        return numbers


_ANY_ARGUMENTS = '{"type":"object","additionalProperties":true}'

# A tool's schema. It should be an object, but clients that convert tools send other values too.
Schema = dict[str, Any] | Any
Strict = Annotated[bool, BeforeValidator(lambda given: given is True)]

# Where APIs keep the schema of a tool's arguments.
SCHEMA_NAMES = ("input_schema", "inputSchema", "parameters")


def schema_text(parameters: Any, name: str = "a tool's schema") -> str:
    """A tool's schema as JSON text. It may be text already; a non-object allows any arguments."""
    if not parameters:
        return ""
    if isinstance(parameters, str):
        with suppress(ValueError, RecursionError):
            parameters = json.loads(parameters)
    return json_text(parameters, name) if isinstance(parameters, dict) else _ANY_ARGUMENTS


def count_first(tools: Any) -> Any:
    """Refuse too many tools before an object is built for each. Deferred ones do not count yet."""
    if isinstance(tools, list):
        groups = (each.get("tools") if isinstance(each, dict) else None for each in tools)
        listed = (
            tool
            for each, group in zip(tools, groups, strict=True)
            for tool in (group if isinstance(group, list) and group else [each])
        )
        count = sum(not (isinstance(tool, dict) and tool.get("defer_loading")) for tool in listed)
        check_limit("the request", count, "tools", limits.MAX_TOOLS)
    return tools
