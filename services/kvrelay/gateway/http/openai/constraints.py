"""The many fields in which OpenAI, vLLM and llama.cpp ask for an answer of a certain shape."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.sampling import Constraint
from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields, SwitchedOff
from kvrelay.gateway.http.json_text import json_text

ANY_OBJECT = {"type": "object"}
_LABELS = frozenset({"name", "description", "strict"})

# A field's name, the kind of its constraint, and its value. A value of None was not given.
Asked = tuple[str, Literal["json_schema", "regex", "choices"], Any]


class NamedSchema(Fields):
    harmless = _LABELS

    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Fields):
    harmless = _LABELS

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    # Where llama.cpp has it, with either of the JSON types.
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def asked(self) -> Iterator[Asked]:
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise BadFieldError("response_format", "response_format needs a json_schema")
        if self.type != "json_schema" and self.json_schema is not None:
            raise BadFieldError(
                "response_format", "response_format has a json_schema, so it needs that type"
            )
        if self.type == "text" and self.definition is not None:
            raise BadFieldError(
                "response_format", "response_format has a schema, so it needs the type json_object"
            )
        given = self.definition, self.json_schema and self.json_schema.definition
        if self.type != "text":
            for schema in [each for each in given if each is not None] or [ANY_OBJECT]:
                yield "response_format", "json_schema", schema


class StructuredOutputs(Fields):
    # Free whitespace is never allowed here, and there is one backend.
    harmless = frozenset({"disable_any_whitespace", "disable_fallback"})
    switched_off: ClassVar[SwitchedOff] = {"disable_additional_properties": (False,)}
    lacking = frozenset({"grammar", "structural_tag", "whitespace_pattern"})

    definition: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None

    def asked(self) -> Iterator[Asked]:
        yield "structured_outputs.json", "json_schema", self.definition
        yield "structured_outputs.regex", "regex", self.regex
        yield "structured_outputs.choice", "choices", self.choice
        if self.json_object:
            yield "structured_outputs.json_object", "json_schema", ANY_OBJECT


class ConstraintFields(Fields):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    json_schema: Any = None
    guided_json: Any = None
    regex: str | None = Field(None, validation_alias=AliasChoices("regex", "guided_regex"))
    choices: list[str] | None = Field(
        None, fail_fast=True, validation_alias=AliasChoices("choices", "guided_choice")
    )

    def _constraint(self) -> Constraint | None:
        """A client that is written for several servers may ask for one shape in several fields."""
        asked = [each for each in self._asked() if each[2] is not None]
        if any(_narrows_any_object(value) for *_, value in asked):
            asked = [each for each in asked if each[2] != ANY_OBJECT]
        names = {_constraint(*each): each[0] for each in asked}
        if len(names) > 1:
            raise InvalidRequestError(
                f"{' and '.join(names.values())} ask for different shapes; give only one"
            )
        return next(iter(names), None)

    def _asked(self) -> Iterator[Asked]:
        yield from self.response_format.asked()
        yield from self.structured_outputs.asked()
        yield "json_schema", "json_schema", self.json_schema
        yield "guided_json", "json_schema", self.guided_json
        yield "regex", "regex", self.regex
        yield "choices", "choices", self.choices


def _narrows_any_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object" and len(schema) > 1


def _constraint(
    name: str, kind: Literal["json_schema", "regex", "choices"], value: Any
) -> Constraint:
    if kind == "choices":
        return Constraint(kind, tuple(value))
    if isinstance(value, str):
        return Constraint(kind, (value,))
    if not isinstance(value, dict):
        raise BadFieldError(name, f"{name} must be a JSON Schema, as an object or as text")
    return Constraint(kind, (json_text(value, "the schema"),))
