"""Parses and checks `chat_template_kwargs`, the variables that a request gives its chat template.

The command line imports this for `--help`, so it must not import Jinja or a tokenizer.
"""

import json
import re
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.validation import without_half_pairs

_NAME = "chat_template_kwargs"
# Templates read the clock through this function. A request sets the clock under the same name.
_CLOCK = "strftime_now"
_CLOCK_CALL = re.compile(rf"""{_CLOCK}\s*\(\s*(?:"([^"]*)"\s*\)|'([^']*)'\s*\))?""")
_FROM_THE_REQUEST = frozenset(
    {"messages", "add_generation_prompt", "continue_final_message", "tools", "documents"}
)


def parse_variables(text: str) -> dict[str, Any]:
    """Parse a JSON object. Empty text means no variables."""
    _check_size(len(text))
    try:
        variables = json.loads(without_half_pairs(text) or "{}")
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise InvalidRequestError(f"{_NAME} is not valid JSON: {error}") from None
    if not isinstance(variables, dict):
        raise InvalidRequestError(f"{_NAME} must be a JSON object")
    return variables


def check_variables(variables: Mapping[str, Any]) -> None:
    """Only JSON values within the limits pass. A huge one is refused without walking it all."""
    level: list[Any] = [variables]
    count = 0
    for _ in range(limits.MAX_TEMPLATE_KWARGS_DEPTH):
        count += sum(map(len, level))
        _check_size(count)  # each value takes a character at least
        values = (v for each in level for v in (each.values() if hasattr(each, "values") else each))
        level = [value for value in values if isinstance(value, dict | list | tuple)]
    if level:
        raise _too_deep()
    try:
        text = json.dumps(dict(variables), ensure_ascii=False, separators=(",", ":"))
        _check_size(len(text))
        text.encode()
    except (TypeError, UnicodeEncodeError):
        raise InvalidRequestError(f"{_NAME} must hold only JSON values, in valid Unicode") from None


def for_template(variables: Mapping[str, Any], own_names: Collection[str]) -> dict[str, Any]:
    """The request's variables, plus `strftime_now`. None may replace a built-in variable."""
    for name in map(str, variables):
        if name in own_names or name in _FROM_THE_REQUEST or name.endswith("_token"):
            raise InvalidRequestError(
                f"{_NAME} cannot set {shorten(name)}, which the model or the rest of the request "
                "decides; leave it out"
            )
    return {**variables, _CLOCK: _time(variables.get(_CLOCK)).strftime}


def clock_format(template: str) -> str:
    """The `strftime` format that keeps as much of a time as the template can print, or "".

    Most print only the day. Their receipts then stay the same for as long as their prompts do.
    """
    if _CLOCK not in template:
        return ""
    formats = [double or single for double, single in _CLOCK_CALL.findall(template)]
    morning, night = datetime(2000, 1, 1, tzinfo=UTC), datetime(2000, 1, 1, 23, 59, 59, tzinfo=UTC)
    is_daily = all(it and morning.strftime(it) == night.strftime(it) for it in formats)
    return "%Y-%m-%d" if formats and is_daily else "%Y-%m-%dT%H:%M:%S"


def sets_clock(variables: Mapping[str, Any]) -> bool:
    return variables.get(_CLOCK) is not None


def with_clock(variables: Mapping[str, Any], date: str) -> Mapping[str, Any]:
    """The variables with the clock set to `date`, unless they set it themselves."""
    return variables if sets_clock(variables) else {**variables, _CLOCK: date}


def _time(given: Any) -> datetime:
    if given is None:
        return datetime.now(UTC)
    try:
        time = datetime.fromisoformat(given)
    except (TypeError, ValueError):
        raise InvalidRequestError(
            f"{_CLOCK} in {_NAME} must be a date or time such as 2024-07-26 or "
            f"2024-07-26T09:30+02:00, not {shorten(given)}"
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _check_size(characters: int) -> None:
    if characters > (limit := limits.MAX_TEMPLATE_KWARGS_CHARACTERS):
        raise InvalidRequestError(f"{_NAME} is too long as JSON; the limit is {limit} characters")


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError(
        f"{_NAME} is nested too deeply; the limit is {limits.MAX_TEMPLATE_KWARGS_DEPTH} levels"
    )
