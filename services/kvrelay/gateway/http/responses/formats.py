"""The `text` of a response's request, which says what shape the answer must have."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from kvrelay.gateway.http.errors import BadFieldError
from kvrelay.gateway.http.fields import Fields
from kvrelay.gateway.http.json_text import Json
from kvrelay.gateway.http.openai.constraints import ANY_OBJECT, Asked


class _Format(Fields):
    harmless = frozenset({"description", "strict"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = Field(default="response", max_length=256)
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    def asked(self) -> Iterator[Asked]:
        if (self.type == "json_schema") != (self.definition is not None):
            raise BadFieldError(
                "text.format", "text.format needs the type json_schema and a schema, or neither"
            )
        schema = ANY_OBJECT if self.type == "json_object" else self.definition
        yield "text.format", "json_schema", schema

    def reported(self) -> Json:
        if self.definition is None:
            return {"type": self.type}
        return {"type": self.type, "name": self.name, "schema": self.definition, "strict": True}


class TextOptions(Fields):
    harmless = frozenset({"verbosity"})

    format: _Format = _Format()
