"""Protobuf skips what it does not know. kvrelay refuses it, since it may change the answer."""

from collections.abc import Mapping
from typing import TypeVar

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from kvrelay.core.errors import InvalidRequestError

Number = TypeVar("Number", bound=int)
Value = TypeVar("Value")


def refuse_unknown_fields(message: Message) -> None:
    """Raise InvalidRequestError if `message` has a field, at any depth, that this release lacks."""
    if len(unknown := UnknownFieldSet(message)):
        raise InvalidRequestError(
            f"{message.DESCRIPTOR.name} has field number {unknown[0].field_number}, "
            "which this release does not support"
        )
    # Not ListFields, which would copy every image.
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            continue
        if field.is_repeated:
            for item in getattr(message, field.name):
                refuse_unknown_fields(item)
        elif message.HasField(field.name):
            refuse_unknown_fields(getattr(message, field.name))


def known(values: Mapping[Number, Value], number: Number, name: str) -> Value:
    """What an enum's number stands for."""
    if number not in values:
        cause = f"has the unknown value {number}" if number else "is not set"
        raise InvalidRequestError(f"{name} {cause}")
    return values[number]
