"""Bounds on the numbers that a bundle stores, whichever file and field they are in."""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass

from kvrelay.core.errors import shorten

# Native code takes an int64, and ctypes wraps a larger integer without a word.
_LARGEST_INTEGER = 1 << 31


def require(is_sound: object, cause: str) -> None:
    if not is_sound:
        raise ValueError(cause)


def require_within(name: str, value: object, least: float, most: float) -> None:
    """With an integer for `least`, the value must be one too."""
    kinds = (int,) if isinstance(least, int) else (int, float)
    if not (isinstance(value, kinds) and type(value) is not bool and least <= value <= most):
        raise ValueError(f"{name} is {shorten(value)}, and must be from {least} to {most}")


def require_plain_numbers(name: str, value: object, least: int = 0) -> None:
    """Every integer in it is from `least` to 2^31, and every float is finite."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        for key, each in value.items():
            require_plain_numbers(key if key.isidentifier() else shorten(key), each, least)
    elif isinstance(value, list | tuple):
        for each in value:
            require_plain_numbers(name, each, least)
    elif isinstance(value, float):
        require(math.isfinite(value), f"{name} is {value}")
    elif type(value) is int:
        require_within(name, value, least, _LARGEST_INTEGER)
