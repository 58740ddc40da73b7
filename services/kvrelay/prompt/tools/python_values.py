"""Writes arguments as those of a Python call."""

import json
import re
from collections.abc import Mapping
from typing import Any

# Templates print any name as it is, an identifier or not. The parser reads one up to its "=".
_BARE_NAME = re.compile(r"""[^\s'"=),][^=]*""")


def is_bare(name: str) -> bool:
    """Any other name of an argument is written as a string."""
    return _BARE_NAME.fullmatch(name) is not None


def keywords(arguments: Mapping[str, Any]) -> str:
    """What stands between the call's parentheses."""
    return ", ".join(
        f"{name if is_bare(name) else _value(name)}={_value(value)}"
        for name, value in arguments.items()
    )


def _value(value: Any) -> str:
    """Not `repr`: LFM2's calls have double quotes, and hidden text must stay unescaped."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(key)}: {_value(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    if value is None or isinstance(value, bool):
        return str(value)
    return json.dumps(value, ensure_ascii=False)
