"""What a model's generation_config.json and --sampling-defaults come to."""

import math
import re

import pytest

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.sampling_defaults import parse_overrides, sampling_defaults

TUNED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ({"eos_token_id": 2, "max_length": 20}, "{}", {}),
        (TUNED | {"do_sample": True}, "{}", TUNED),
        (TUNED | {"do_sample": None, "min_p": None}, "{}", TUNED),
        (TUNED | {"do_sample": False}, "{}", TUNED | {"temperature": 0}),
        ({"top_k": -1, "min_p": 0.05}, "{}", {"top_k": 0, "min_p": 0.05}),
        (TUNED, '\ufeff{"top_k": 5.0}\r', TUNED | {"top_k": 5}),
        ({"top_k": 20, "top_p": 0.8}, '{"top_k": null}', {"top_p": 0.8}),
        (TUNED, '{"do_sample": false}', TUNED | {"temperature": 0}),
        (TUNED | {"do_sample": False}, '{"do_sample": true}', TUNED),
        ({"do_sample": False}, '{"temperature": 0.3}', {"temperature": 0.3}),
    ],
)
def test_defaults_are_the_models_under_the_flags(config, overrides, expected, caplog):
    assert sampling_defaults(config, parse_overrides(overrides)) == expected
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", "0.7"),
        ("temperature", True),
        pytest.param("temperature", 10**400, id="huge"),
        ("top_p", math.nan),
        ("top_k", 2.5),
        ("repetition_penalty", 0),
        ("do_sample", "false"),
    ],
)
def test_a_models_bad_value_is_ignored_with_a_warning(name, value, caplog):
    assert sampling_defaults({name: value, "min_p": 0.1}) == {"min_p": 0.1}
    assert f"generation_config.json: {name} must be" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("temperature=1", "takes a JSON object"),
        ("[1]", "takes a JSON object"),
        ('{"seed": 1}', "'seed' is not one of temperature, top_k"),
        ('{"top_p": 2}', "top_p must be a number that is from 0 to 1, not 2"),
        ('{"do_sample": false, "temperature": 0.5}', "give only one"),
    ],
)
def test_a_bad_flag_is_refused(text, cause):
    with pytest.raises(InvalidRequestError, match=f"^--sampling-defaults.*{re.escape(cause)}"):
        parse_overrides(text)
