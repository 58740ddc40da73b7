"""Runs a chat template's Jinja as transformers does, on text that holds stand-ins."""

import json
import re
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2.filters import do_dictsort
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrelay.core import limits
from kvrelay.core.errors import InvalidRequestError, ModelError, shorten
from kvrelay.prompt.chat.markers import unescaped

# Marks the assistant's text for training, and changes no output.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class TooSlowError(Exception):
    """No InvalidRequestError yet, since after one of those the chat is tried in another form."""


class Jinja:
    def __init__(self, source: str, stand_ins: Mapping[int, int]) -> None:
        self._stand_ins = stand_ins
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters.update(tojson=_to_json, dictsort=self._dictsort)
        environment.globals.update(raise_exception=_refuse)
        self.global_names = frozenset(environment.globals)
        try:
            self._template = environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template is not valid Jinja: {error.message}") from error

    def run(self, variables: Mapping[str, Any]) -> str:
        """Some templates take time as the square of the number of messages."""
        pieces, deadline = [], time.thread_time() + limits.MAX_TEMPLATE_SECONDS
        try:
            for piece in self._template.generate(variables):
                pieces.append(piece)
                if time.thread_time() > deadline:
                    break
            else:
                return "".join(pieces)
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).translate(self._stand_ins)
            raise InvalidRequestError(
                f"the model's chat template refuses these messages: {shorten(cause, 200)}"
            ) from error
        raise TooSlowError(
            f"the model's chat template takes over the limit of {limits.MAX_TEMPLATE_SECONDS} s "
            "on these messages; send fewer"
        )

    def _dictsort(self, value: Mapping[Any, Any], *more: Any, **options: Any) -> list[Any]:
        """In the order of the keys that the stand-ins stand for."""
        keys = {k.translate(self._stand_ins) if isinstance(k, str) else k: k for k in value}
        real = {name: value[key] for name, key in keys.items()}
        return [(keys[name], item) for name, item in do_dictsort(real, *more, **options)]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    text = json.dumps(value, **{"ensure_ascii": False, **options})
    return unescaped(text) if options.get("ensure_ascii") else text
