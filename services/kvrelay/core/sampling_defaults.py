"""The sampling options that a model or an operator supplies where a request leaves them unset."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvrelay.core.errors import InvalidRequestError, shorten
from kvrelay.core.sampling import DEFAULTABLE, NUMBER_OPTIONS, int_if_whole
from kvrelay.core.validation import json_argument

logger = logging.getLogger(__name__)

_OPTIONS = {option.name: option for option in NUMBER_OPTIONS if option.name in DEFAULTABLE}
_NAMES = (*_OPTIONS, "do_sample")
# What makers recommend, for families whose generation_config.json can be missing or set nothing.
# Qwen3.5's cards give several sets, all with this top_k. This is the set for thinking mode, which
# every size shares.
_QWEN3_5 = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}
_MODEL_CARDS: dict[str, dict[str, float]] = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "lfm2_moe": {"temperature": 0.3, "min_p": 0.15, "repetition_penalty": 1.05},
}


def with_model_card(generation_config: Mapping[str, Any], family: str) -> dict[str, Any]:
    """The generation config for export to store, with the model card's defaults if it has none.

    A config can exist and set nothing: transformers writes one whenever it saves a model.
    """
    has_chosen = any(generation_config.get(name) is not None for name in _NAMES)
    return {**generation_config, **({} if has_chosen else _MODEL_CARDS.get(family, {}))}


def sampling_defaults(
    generation_config: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The model's defaults, with `overrides` from `parse_overrides` on top.

    An option that neither sets is left out, and keeps kvrelay's own default.
    """
    values, overrides = _usable(generation_config), overrides or {}
    if overrides.get("temperature") is not None:
        values.pop("do_sample", None)
    values.update(overrides)
    # Only an explicit `do_sample: false` means greedy. Most files omit it because nobody chose a
    # value.
    if values.pop("do_sample", None) is False:
        values["temperature"] = 0.0
    return {name: values[name] for name in _OPTIONS if values.get(name) is not None}


def in_force(defaults: Mapping[str, float]) -> dict[str, float]:
    """The value of every defaultable option for a request that sets none of them."""
    return {name: defaults.get(name, option.default) for name, option in _OPTIONS.items()}


def describe(defaults: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.10g}" for name, value in in_force(defaults).items())


def parse_overrides(text: str) -> dict[str, Any]:
    """Parse --sampling-defaults, such as `{"top_k": 20}`. A null drops the model's value."""
    if (given := json_argument(text)) is None:
        raise InvalidRequestError(
            f'--sampling-defaults takes a JSON object such as {{"temperature": 0.7}}, '
            f"not {shorten(text)}"
        )
    try:
        return checked_overrides(given)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"--sampling-defaults: {error}") from None


def checked_overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: _checked(name, value) for name, value in given.items()}
    if values.get("do_sample") is False and values.get("temperature"):
        raise InvalidRequestError("do_sample false means temperature 0; give only one")
    return values


def _usable(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The config's valid values. A bad one is logged and skipped, so the model is still served."""
    values = {}
    for name in _NAMES:
        try:
            values[name] = _checked(name, generation_config.get(name))
        except InvalidRequestError as error:
            logger.warning("ignoring a value in the model's generation_config.json: %s", error)
    return values


def _checked(name: str, value: Any) -> Any:
    if name not in _NAMES:
        raise InvalidRequestError(f"{shorten(name)} is not one of {', '.join(_NAMES)}")
    if value is None or (name == "do_sample" and isinstance(value, bool)):
        return value
    if name == "do_sample":
        raise InvalidRequestError(f"do_sample must be true or false, not {shorten(value)}")
    option, number = _OPTIONS[name], int_if_whole(value)
    if name == "top_k" and number == -1:  # other servers' way to write "all"
        return 0
    with suppress(OverflowError):  # an integer too large for a float
        if type(number) in (int, option.type) and option.allowed.holds(float(number)):
            return option.type(number)
    kind = "a whole number" if option.type is int else "a number"
    raise InvalidRequestError(
        f"{name} must be {kind} that is {option.allowed.words}, not {shorten(value)}"
    )
