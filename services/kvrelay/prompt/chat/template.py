"""Runs a model's chat template so that nothing that a user types can become a special token.

The output is what the template makes of the real text, with special tokens' names escaped. To know
which parts of it are the template's own, it is made again with as much hidden as leaves it the
same: each text behind a numbered marker, or else each bracket behind a stand-in. A marker that is
missing from the output also shows what the template dropped.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from math import inf
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrelay.core.errors import InvalidRequestError, ModelError, shorten
from kvrelay.core.request import Chat, Message
from kvrelay.prompt.chat import variables
from kvrelay.prompt.chat.markers import END, MARKER, Escaper, Hider, Rendered, hide_all
from kvrelay.prompt.folder import ChatSettings

# Marks the assistant's text for training, and changes no output.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
# Templates want a message without images as a string, as a list, or either by its role. These
# are the roles that get a string, in the order tried.
_STRING_ROLES = (("system", "user", "assistant"), (), ("system",), ("system", "assistant"))
_QUESTION, _ANSWER = Message("user", ("a",)), Message("assistant", ("b",))

_Parts = list[dict[str, str]]


class ChatTemplate:
    """`specials` are the names of the tokenizer's special tokens."""

    def __init__(
        self, settings: ChatSettings, image_token: str | None = None, specials: Collection[str] = ()
    ) -> None:
        self._escaper = Escaper(specials, settings.template)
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
        given = variables.for_template(chat.chat_template_kwargs, self._own_names)
        string_roles, blind = self._render_blind(chat, given)
        run = partial(self._render_as, chat, given, string_roles)
        wanted = run(self._escaper.hide_spellings)[0].text
        if chat.continue_final_message and not _ends_with(wanted, chat.messages[-1]):
            # The template cut it as it would an old answer, but the model is to go on from it all.
            run = partial(run, hide_last=hide_all)
            wanted = run(self._escaper.hide_spellings)[0].text
        if blind.text == wanted:
            return blind
        with suppress(InvalidRequestError):
            rendered, contents = run(self._escaper.hide_brackets)
            if rendered.text == wanted and not self._lost_images(contents, rendered.markup):
                return rendered
        raise InvalidRequestError(
            "the model's chat template works on text in the messages that could become a special "
            "token; take such tokens' names and brackets out of it"
        )

    @cached_property
    def spaces_answers(self) -> bool:
        """Whether an answer's first space is the template's own, as after "Assistant:".

        The model has to write that space, and the template adds it again to an earlier answer.
        """
        try:
            asked = self.render(Chat((_QUESTION,))).markup
            answered = self.render(Chat((_QUESTION, _ANSWER, _QUESTION))).markup
        except InvalidRequestError:
            return False
        return answered.startswith(asked + " ")

    def after_an_answer(self) -> str:
        """What the template writes between an answer and the next question, without white space."""
        try:
            rendered = self.render(Chat((_QUESTION, _ANSWER, _QUESTION)))
        except InvalidRequestError:
            return ""
        pieces = MARKER.split(rendered.markup)
        return pieces[-3].strip() if pieces[-4::2] == ["1", "2"] else ""

    def _render_blind(
        self, chat: Chat, given: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], Rendered]:
        """With all text hidden, in the first form of the messages that loses none of it."""
        failures = []
        for string_roles in _STRING_ROLES:
            try:
                rendered, contents = self._render_as(chat, given, string_roles, hide_all)
            except InvalidRequestError as error:
                failures.append((inf, str(error)))
                continue
            losses = _lost_texts(chat, contents, rendered.markup)
            losses += self._lost_images(contents, rendered.markup)
            if not losses:
                return string_roles, rendered
            failures.append((len(losses), f"the model's chat template would drop {losses[0]}"))
        # The form that came closest names the real obstacle.
        raise InvalidRequestError(min(failures, key=lambda failure: failure[0])[1])

    def _render_as(
        self,
        chat: Chat,
        given: Mapping[str, Any],
        string_roles: tuple[str, ...],
        hide: Hider,
        hide_last: Hider | None = None,
    ) -> tuple[Rendered, list[_Parts]]:
        texts: list[str] = []
        contents = [_parts(message, partial(hide, texts=texts)) for message in chat.messages[:-1]]
        contents.append(_parts(chat.messages[-1], partial(hide_last or hide, texts=texts)))
        if chat.continue_final_message:
            _leave_open(contents[-1])
        rendered = self._run_with(_context(chat, contents, string_roles), given, texts)
        if chat.continue_final_message:
            rendered = _cut_at_the_end(rendered, contents[-1])
        return rendered, contents

    def _run_with(
        self, context: Mapping[str, Any], given: Mapping[str, Any], texts: list[str]
    ) -> Rendered:
        """Hide as much of the request's variables as leaves the template's output the same.

        A template may compare or change a variable's text, which it cannot do to a marker.
        """
        stand_ins = self._escaper.stand_ins
        wanted = self._run({**given, **context})
        for hide in (hide_all, self._escaper.hide_brackets):
            all_texts = list(texts)
            hidden = variables.with_text_changed(given, partial(hide, texts=all_texts))
            if len(all_texts) == len(texts) and hide is hide_all:
                return Rendered(wanted, tuple(texts), stand_ins)
            with suppress(InvalidRequestError):
                rendered = Rendered(self._run({**hidden, **context}), tuple(all_texts), stand_ins)
                if rendered.fill(rendered.markup, first=len(texts)) == wanted.translate(stand_ins):
                    return rendered
        raise InvalidRequestError(
            "the model's chat template works on text in chat_template_kwargs that could become a "
            "special token; take such tokens' names and brackets out of it"
        )

    def _run(self, context: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **context})
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).translate(self._escaper.stand_ins)
            raise InvalidRequestError(
                f"the model's chat template refuses these messages: {shorten(cause, 200)}"
            ) from error

    def _lost_images(self, contents: list[_Parts], markup: str) -> list[str]:
        images = sum(part["type"] == "image" for parts in contents for part in parts)
        if self._image_token and (places := markup.count(self._image_token)) != images:
            return [f"images: it has places for {places}, and the messages hold {images}"]
        return []


def _lost_texts(chat: Chat, contents: list[_Parts], markup: str) -> list[str]:
    kept = set(MARKER.findall(markup))
    return [
        f"the text of message {number} (role {message.role})"
        for number, (message, parts) in enumerate(zip(chat.messages, contents, strict=True), 1)
        for part in parts
        if not kept.issuperset(MARKER.findall(part.get("text", "")))
    ]


def _context(chat: Chat, contents: list[_Parts], string_roles: tuple[str, ...]) -> dict[str, Any]:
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


def _parts(message: Message, hide: Callable[[str], str]) -> _Parts:
    """Neighbouring texts are joined, so text in several parts equals the same text in one."""
    parts: _Parts = []
    for is_text, group in groupby(message.parts or ("",), key=lambda part: isinstance(part, str)):
        if is_text:
            text = "".join(part for part in group if isinstance(part, str))
            parts.append({"type": "text", "text": hide(text)})
        else:
            parts += [{"type": "image"} for _ in group]
    return parts


def _leave_open(parts: _Parts) -> None:
    """Mark a message's end. The space after the mark will show whether the template trims."""
    if "text" not in parts[-1]:
        parts.append({"type": "text", "text": ""})
    parts[-1]["text"] += f"{END} "


def _ends_with(text: str, message: Message) -> bool:
    """Whether the message's closing text ends `text`, white space apart."""
    last = _parts(message, str)[-1].get("text", "")
    return "".join(text.split()).endswith("".join(last.split()))


def _cut_at_the_end(rendered: Rendered, parts: _Parts) -> Rendered:
    markup, found, rest = rendered.markup.rpartition(END)
    if not found:
        raise InvalidRequestError("the model's chat template would drop the message to continue")
    # Before a message with no text, the space is the template's own.
    if not rest.startswith(" ") and parts[-1]["text"].strip() != END:
        markup = markup.rstrip()
    return replace(rendered, markup=markup)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})
