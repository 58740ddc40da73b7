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
