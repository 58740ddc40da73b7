"""A part of a parsed body as JSON text again, which is how the core takes schemas and arguments."""

import json
from typing import Any

from kvrelay.core.errors import InvalidRequestError

Json = dict[str, Any]


def json_text(value: object, name: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise InvalidRequestError(f"{name} is nested too deeply") from None


def as_text(value: object, name: str) -> str:
    """A string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json_text(value, name)


def whole_characters(text: str) -> str:
    """With U+FFFD in place of each half of a surrogate pair that stands alone."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
