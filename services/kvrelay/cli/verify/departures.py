"""Finds the first place at which a saved answer departs from the model's."""

from collections.abc import Iterator
from itertools import zip_longest
from os.path import commonprefix
from typing import Any

from kvrelay.cli.verify.answers import Answer, Choice
from kvrelay.core.errors import shorten
from kvrelay.gateway.http.encoding import Json

_SHOWN = 30  # characters on each side of a departure
_EMPTY: tuple[object, ...] = (None, "", [], {})


def first_departure(saved: Answer, own: Answer) -> str | None:
    """Where they differ and how, as one printable line. None if they are the same."""
    return next(_departures(saved, own), None)


def _departures(saved: Answer, own: Answer) -> Iterator[str]:
    if (count := len(saved.choices)) != len(own.choices):
        yield f"the reply has {count} choices, and the request asks for {len(own.choices)}"
    for index, pair in enumerate(zip(saved.choices, own.choices, strict=False)):
        place = f"choice {index}, " * (count > 1)
        yield from (place + each for each in _in_choice(*pair))
    yield from _in_fields(saved, own)


def _in_choice(saved: Choice, own: Choice) -> Iterator[str]:
    """In the order in which a model writes."""
    yield from _in_value("reasoning", saved.reasoning, own.reasoning)
    yield from _in_value("text", saved.text, own.text)
    for index, (theirs, ours) in enumerate(zip_longest(saved.calls, own.calls)):
        place = f"tool_calls[{index}]"
        if theirs and ours:
            yield from _in_value(place, theirs.fields, ours.fields)
        else:
            names = (f"a call of {shorten(it.name)}" if it else "no call" for it in (theirs, ours))
            yield _departure(place, *names)
    yield from _in_fields(saved, own)


def _in_fields(saved: Answer | Choice, own: Answer | Choice) -> Iterator[str]:
    for name, value in saved.rest.items():
        yield from _in_value(name, value, own.rest[name])
    for name, value in saved.optional.items():
        if value is not None:
            yield from _in_value(name, value, own.optional.get(name))


def _in_value(place: str, saved: Any, own: Any) -> Iterator[str]:
    if saved in _EMPTY and own in _EMPTY:
        return
    if isinstance(saved, str) and isinstance(own, str):
        if saved != own:
            yield _in_text(place, saved, own)
    elif isinstance(saved, dict) and isinstance(own, dict):
        yield from _in_object(place, saved, own)
    elif isinstance(saved, list) and isinstance(own, list):
        for index, pair in enumerate(zip(saved, own, strict=False)):
            yield from _in_value(f"{place}[{index}]", *pair)
        if len(saved) != len(own):
            yield _departure(place, f"{len(saved)} entries", str(len(own)))
    elif saved != own or isinstance(saved, bool) != isinstance(own, bool):
        yield _departure(place, *("nothing" if it is None else shorten(it) for it in (saved, own)))


def _in_object(place: str, saved: Json, own: Json) -> Iterator[str]:
    for name in own | saved:
        step = f".{name}" if name.isascii() and name.isidentifier() else f"[{shorten(name)}]"
        yield from _in_value(place + step[: 2 * _SHOWN], saved.get(name), own.get(name))


def _in_text(place: str, saved: str, own: str) -> str:
    """`repr` escapes what a terminal would act on, and leaves every language readable."""
    if max(len(saved), len(own)) <= _SHOWN:
        return _departure(place, repr(saved), repr(own))
    at = len(commonprefix([saved, own]))  # noqa: RUF071 - these are no paths
    after = f", after {saved[max(at - _SHOWN, 0) : at]!r}" * bool(at)
    rests = (repr(text[at : at + _SHOWN]) if text[at:] else "no more" for text in (saved, own))
    return _departure(f"{place}, character {at + 1}{after}", *rests)


def _departure(place: str, saved: str, own: str) -> str:
    return f"{place}: the reply has {saved}, and the model gives {own}"
