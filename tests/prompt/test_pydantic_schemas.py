"""Pydantic accepts the answers that its own schemas allow."""

from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from tests.support.schemas import NUMBER, TEXT, answers


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    lives: int = 1


class Post(BaseModel):
    tags: set[str] = set()
    title: str


@pytest.mark.parametrize(
    "annotation",
    [
        UUID4,
        Path,
        SecretStr,
        date,
        time,
        datetime,
        Post,
        set[Literal["a", "b", "c"]],
        Annotated[Cat | Dog, Field(discriminator="kind")],
    ],
    ids=[
        "UUID4",
        "Path",
        "SecretStr",
        "date",
        "time",
        "datetime",
        "optional set",
        "set of literals",
        "tags with defaults",
    ],
)
def test_answers_validate_in_pydantic(annotation):
    adapter = TypeAdapter(annotation)
    for text in answers(adapter.json_schema()):
        adapter.validate_json(text)


class WithDecimalPattern(GenerateJsonSchema):
    """Some releases of Pydantic give a Decimal's string its pattern only when asked."""

    def get_decimal_pattern(self, schema):
        return self.build_decimal_pattern(schema)


def test_a_decimal_validates_in_pydantic():
    adapter = TypeAdapter(Decimal)
    looking_ahead = {"anyOf": [NUMBER, TEXT | {"pattern": r"^(?!\.$)\d*\.?\d*$"}]}
    for schema in (adapter.json_schema(schema_generator=WithDecimalPattern), looking_ahead):
        for text in answers(schema):
            adapter.validate_json(text)
