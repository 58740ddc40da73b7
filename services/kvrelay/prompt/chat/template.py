"""Runs a model's chat template without showing it anybody's text.

The template sees a numbered marker in place of each text. So nothing that a user types can become
a special token, and a marker that is missing from the output shows what the template dropped.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrelay.core.errors import InvalidRequestError, ModelError, shorten
from kvrelay.core.request import Chat, Message
from kvrelay.prompt.chat import variables
from kvrelay.prompt.chat.markers import END, MARKER, Hider, Rendered, hide_all, hide_brackets
from kvrelay.prompt.folder import ChatSettings

# Marks the assistant's text for training, and changes no output.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
# Templates want a message without images as a string, as a list, or either by its role. These
# are the roles that get a string, in the order tried.
_STRING_ROLES = (("system", "user", "assistant"), (), ("system",), ("system", "assistant"))


class ChatTemplate:
    """`specials` are the names of the tokenizer's special tokens."""

    def __init__(
        self, settings: ChatSettings, image_token: str | None = None, specials: Collection[str] = ()
    ) -> None:
        self._hiders: tuple[Hider, ...] = (hide_all, hide_brackets(specials))
        self._variables = settings.variables
        self._image_token = image_token
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse)
        self._own_names = {*environment.globals, *settings.variables}
        try:
            source = _GENERATION_TAG.sub(r"\1with\2", settings.template)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the chat template is not valid Jinja: {error.message}") from error

    def render(self, chat: Chat) -> Rendered:
        """Render up to the start of the assistant's answer, or refuse rather than lose a part."""
        texts: list[str] = []
        contents = [_marked_parts(message, texts) for message in chat.messages]
        if chat.continue_final_message:
            _leave_open(contents[-1])
        given = variables.for_template(chat.chat_template_kwargs, self._own_names)
        failures = []
        for string_roles in _STRING_ROLES:
            try:
                rendered = self._run_with(_context(chat, contents, string_roles), given, texts)
                if chat.continue_final_message:
                    rendered = _cut_at_the_end(rendered, contents[-1])
            except InvalidRequestError as error:
                failures.append((len(texts) + 2, str(error)))
                continue
            losses = self._losses(chat, contents, rendered.markup)
            if not losses:
                return rendered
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

    def _run_with(
        self, context: Mapping[str, Any], given: Mapping[str, Any], texts: list[str]
    ) -> Rendered:
        """Hide as much of the request's variables as leaves the template's output the same.

        A template may compare or change a variable's text, which it cannot do to a marker.
        """
        wanted = self._run({**given, **context})
        for hide in self._hiders:
            all_texts = list(texts)
            hidden = variables.with_text_changed(given, partial(hide, texts=all_texts))
            if len(all_texts) == len(texts):
                return Rendered(wanted, tuple(texts))
            with suppress(InvalidRequestError):
                rendered = Rendered(self._run({**hidden, **context}), tuple(all_texts))
                if rendered.fill(rendered.markup, first=len(texts)) == wanted:
                    return rendered
        raise InvalidRequestError(
            "the model's chat template works on text in chat_template_kwargs that could become a "
            "special token; take such tokens' names and brackets out of it"
        )

    def _run(self, context: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **context})
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequestError(
                f"the model's chat template refuses these messages: {shorten(str(error), 200)}"
            ) from error

    def _losses(self, chat: Chat, contents: list[list[dict[str, str]]], markup: str) -> list[str]:
        kept = set(MARKER.findall(markup))
        losses = [
            f"the text of message {number} (role {message.role})"
            for number, (message, parts) in enumerate(zip(chat.messages, contents, strict=True), 1)
            for part in parts
            if not kept.issuperset(MARKER.findall(part.get("text", "")))
        ]
        images = sum(part["type"] == "image" for parts in contents for part in parts)
        if self._image_token and (places := markup.count(self._image_token)) != images:
            losses.append(f"images: it has places for {places}, and the messages hold {images}")
        return losses


def _context(
    chat: Chat, contents: list[list[dict[str, str]]], string_roles: tuple[str, ...]
) -> dict[str, Any]:
    messages = []
    for message, parts in zip(chat.messages, contents, strict=True):
        as_string = message.role in string_roles and len(parts) == 1 and "text" in parts[0]
        messages.append({"role": message.role, "content": parts[0]["text"] if as_string else parts})
    return {
        "messages": messages,
        "add_generation_prompt": not chat.continue_final_message,
        "tools": None,
        "documents": None,
    }


def _marked_parts(message: Message, texts: list[str]) -> list[dict[str, str]]:
    """Neighbouring texts are joined, so text in several parts equals the same text in one."""
    parts: list[dict[str, str]] = []
    for is_text, group in groupby(message.parts or ("",), key=lambda part: isinstance(part, str)):
        if is_text:
            text = "".join(part for part in group if isinstance(part, str))
            parts.append({"type": "text", "text": hide_all(text, texts)})
        else:
            parts += [{"type": "image"} for _ in group]
    return parts


def _leave_open(parts: list[dict[str, str]]) -> None:
    """Mark a message's end. The space after the mark will show whether the template trims."""
    if "text" not in parts[-1]:
        parts.append({"type": "text", "text": ""})
    parts[-1]["text"] += f"{END} "


def _cut_at_the_end(rendered: Rendered, parts: list[dict[str, str]]) -> Rendered:
    markup, found, rest = rendered.markup.rpartition(END)
    if not found:
        raise InvalidRequestError("the model's chat template would drop the message to continue")
    # Before a message with no text, the space is the template's own.
    if not rest.startswith(" ") and MARKER.search(parts[-1]["text"]):
        markup = markup.rstrip()
    return Rendered(markup, rendered.texts)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})
