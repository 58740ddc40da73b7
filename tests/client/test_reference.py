"""The help and docs/reference.md, held to the real command line."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main

from docs import write_reference
from kvrelay.cli.main import app

COMMANDS = typer.main.get_command(app).commands
PAGE = write_reference.PAGE.read_text(encoding="utf-8")


def test_the_page_is_current():
    assert write_reference.render() == PAGE, "run `make reference`"


def test_the_page_names_every_variable_in_the_source():
    sources = (Path(__file__).parents[2] / "services").rglob("*.py")
    named = {name for file in sources for name in re.findall(r'"(KVRELAY_\w+)"', file.read_text())}
    assert "KVRELAY_CACHE" in named
    assert {name for name in named if f"`{name}`" not in PAGE} == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_whose_flags_exist(name):
    examples = COMMANDS[name].help.partition("Examples:")[2].replace("\\\n", " ")
    lines = [shlex.split(line) for line in examples.strip().splitlines()]
    assert ["kvrelay", name] in [words[:2] for words in lines]
    for words in (words for words in lines if words[:1] == ["kvrelay"]):
        known = {flag for p in COMMANDS[words[1]].params for flag in p.opts + p.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= known
