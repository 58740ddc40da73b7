"""Runs a model's chat template without showing it anybody's text.

The template sees a numbered marker in place of each text. So nothing that a user types can become
a special token, and a marker that is missing from the output shows what the template dropped.
"""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrelay.core.errors import InvalidRequestError, ModelError, shorten
from kvrelay.core.request import Chat, Message
from kvrelay.prompt.folder import ChatSettings

# Private-use characters: `repr` escapes them, so a list that is printed whole holds no marker.
_MARKER = re.compile("\ue000(\\d+)\ue001")
# Marks the assistant's text for training, and changes no output.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
# Templates want a message without images as a string, as a list, or either by its role. These
# are the roles that get a string, in the order tried.
_STRING_ROLES = (("system", "user", "assistant"), (), ("system",), ("system", "assistant"))


@dataclass(frozen=True)
class Rendered:
    """`markup` is the template's own output, with markers for `texts`."""

    markup: str
    texts: tuple[str, ...]

    def fill(self, run: str) -> str:
        """Put the users' text back into a run of the markup."""
        return _MARKER.sub(lambda marker: self.texts[int(marker[1])], run)


class ChatTemplate:
    def __init__(self, settings: ChatSettings, image_token: str | None = None) -> None:
        self._variables = settings.variables
        self._image_token = image_token
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        try:
            source = _GENERATION_TAG.sub(r"\1with\2", settings.template)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template is not valid Jinja: {error.message}") from error

    def render(self, chat: Chat) -> Rendered:
        """Render up to the start of the assistant's answer, or refuse rather than lose a part."""
        texts: list[str] = []
        contents = [_marked_parts(message, texts) for message in chat.messages]
        failures = []
        for string_roles in _STRING_ROLES:
            try:
                markup = self._run(chat, contents, string_roles)
            except InvalidRequestError as error:
                failures.append((len(texts) + 2, str(error)))
                continue
            losses = self._losses(chat, contents, markup)
            if not losses:
                return Rendered(markup, tuple(texts))
            failures.append((len(losses), f"the model's chat template would drop {losses[0]}"))
        # The form that came closest names the real obstacle.
        raise InvalidRequestError(min(failures, key=lambda failure: failure[0])[1])

    @cached_property
    def spaces_answers(self) -> bool:
        """Whether an answer's first space is the template's own, as after "Assistant:".

        The model has to write that space, and the template adds it again to an earlier answer.
        """
        question, answer = Message("user", ("a",)), Message("assistant", ("b",))
        try:
            asked = self.render(Chat((question,))).markup
            answered = self.render(Chat((question, answer, question))).markup
        except InvalidRequestError:
            return False
        return answered.startswith(asked + " ")

    def _run(
        self, chat: Chat, contents: list[list[dict[str, str]]], string_roles: tuple[str, ...]
    ) -> str:
        messages = []
        for message, parts in zip(chat.messages, contents, strict=True):
            as_string = message.role in string_roles and len(parts) == 1 and "text" in parts[0]
            content = parts[0]["text"] if as_string else parts
            messages.append({"role": message.role, "content": content})
        try:
            return self._template.render(
                self._variables,
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"the model's chat template refuses these messages: {shorten(str(error), 200)}"
            ) from error

    def _losses(self, chat: Chat, contents: list[list[dict[str, str]]], markup: str) -> list[str]:
        kept = set(_MARKER.findall(markup))
        losses = [
            f"the text of message {number} (role {message.role})"
            for number, (message, parts) in enumerate(zip(chat.messages, contents, strict=True), 1)
            for part in parts
            if not kept.issuperset(_MARKER.findall(part.get("text", "")))
        ]
        images = sum(part["type"] == "image" for parts in contents for part in parts)
        if self._image_token and (places := markup.count(self._image_token)) != images:
            losses.append(f"images: it has places for {places}, and the messages hold {images}")
        return losses


def _marked_parts(message: Message, texts: list[str]) -> list[dict[str, str]]:
    """Neighbouring texts are joined, so text in several parts equals the same text in one."""
    parts: list[dict[str, str]] = []
    for is_text, group in groupby(message.parts or ("",), key=lambda part: isinstance(part, str)):
        if is_text:
            text = "".join(part for part in group if isinstance(part, str))
            parts.append({"type": "text", "text": _mark(text, texts)})
        else:
            parts += [{"type": "image"} for _ in group]
    return parts


def _mark(text: str, texts: list[str]) -> str:
    """The space around the text stays outside the marker, for templates that trim it."""
    core = text.strip()
    if not core:
        return text
    texts.append(core)
    before = len(text) - len(text.lstrip())
    return f"{text[:before]}\ue000{len(texts) - 1}\ue001{text[before + len(core) :]}"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})
