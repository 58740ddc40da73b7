"""Runs a model's chat template so that nothing that a user types can become a special token.

The output is what the template makes of the real text, with special tokens' names escaped. To know
which parts of it are the template's own, it is made again with as much hidden as leaves it the
same: each text behind a numbered marker, or else each bracket behind a stand-in. A marker that is
missing from the output also shows what the template dropped.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from math import inf
from typing import Any

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.request import Chat, Message
from kvrelay.core.tools import Tool, ToolCall
from kvrelay.prompt.chat import history, thoughts, variables
from kvrelay.prompt.chat.context import Habits, Parts, context_of, parts_of
from kvrelay.prompt.chat.jinja import Jinja, TooSlowError
from kvrelay.prompt.chat.markers import (
    END,
    MARKER,
    Escaper,
    Hider,
    Rendered,
    hide_all,
    with_text_changed,
)
from kvrelay.prompt.checks import images_of
from kvrelay.prompt.folder import ChatSettings
from kvrelay.prompt.tools.formats import FORMATS, PLAIN

# Templates want a message without images as a string, as a list, or either by its role. These
# are the roles that get a string, in the order tried.
_STRING_ROLES = (("system", "user", "assistant"), (), ("system",), ("system", "assistant"))
_QUESTION, _ANSWER = Message("user", ("a",)), Message("assistant", ("b",))
# Shows what a template does with a tool, a call and its result.
_CALL = Message("assistant", (), tool_calls=(ToolCall("a" * 9, "called_tool", '{"a": 1}'),))
_RESULT = Message("tool", ("c",), tool_call_id="a" * 9)
_TOOL_USE = Chat(
    (_QUESTION, _CALL, _RESULT),
    tools=(
        Tool("listed_tool", "d", '{"type": "object", "properties": {"a": {"type": "number"}}}'),
    ),
)
_TWO_CALLS = replace(
    _TOOL_USE, messages=(_QUESTION, replace(_CALL, tool_calls=_CALL.tool_calls * 2), _RESULT)
)


class ChatTemplate:
    """`specials` are the names of the tokenizer's special tokens."""

    def __init__(
        self, settings: ChatSettings, image_token: str | None = None, specials: Collection[str] = ()
    ) -> None:
        self._escaper = Escaper(specials, settings.template)
        self._source = settings.template
        self.thought = thoughts.thought_of(settings.template)
        self._variables = settings.variables
        self._image_token = image_token
        self._jinja = Jinja(settings.template, self._escaper.stand_ins)
        self._own_names = {*self._jinja.global_names, *settings.variables}

    def render(self, chat: Chat) -> Rendered:
        """Render up to the start of the assistant's answer, or refuse rather than lose a part."""
        habits, refusal = self.habits, None
        for version, _ in groupby(history.versions(chat, habits.format)):
            try:
                return replace(self._render(version, habits), images=tuple(images_of(version)))
            except InvalidRequestError as error:
                refusal = refusal or error  # which is about the chat as its author knows it
            except TooSlowError as error:
                raise InvalidRequestError(str(error)) from None
        assert refusal is not None
        raise refusal

    @cached_property
    def habits(self) -> Habits:
        """Its format is the first whose signs it has, and that it is seen to follow."""
        in_parts = "[THINK]" in self._source and "reasoning_content" not in self._source
        signed = (it for it in FORMATS if all(sign in self._source for sign in it.signs))
        for format in signed:
            if habits := self._habits_with(Habits(format, thinks_in_parts=in_parts)):
                return habits
        return Habits(thinks_in_parts=in_parts)

    def _habits_with(self, trial: Habits) -> Habits | None:
        """None if the template has no tools, or writes calls in some other way."""
        format = trial.format
        try:
            text = "" if format is PLAIN else self._render(_TOOL_USE, trial).text
        except InvalidRequestError:
            return None
        if "listed_tool" not in text:
            return None
        if "called_tool" not in text:
            return replace(trial, prints_calls=False) if format.can_write else None
        if format.known_by_gap and not self._has_gap(trial):
            return None
        opening = "".join((*format.openings[0], "called_tool"))
        return trial if "".join(opening.split()) in "".join(text.split()) else None

    def _has_gap(self, trial: Habits) -> bool:
        """Whether two calls are joined just as the format has it, white space and all."""
        gap = f"{trial.format.after_arguments}{trial.format.between}called_tool"
        try:
            return gap in self._render(_TWO_CALLS, trial).text
        except InvalidRequestError:
            return False

    def _render(self, chat: Chat, habits: Habits) -> Rendered:
        given = variables.for_template(chat.chat_template_kwargs, self._own_names)
        given = thoughts.switches(chat, self._source) | given
        string_roles, blind = self._render_blind(chat, habits, given)
        run = partial(self._render_as, chat, habits, given, string_roles)
        escaper = self._escaper
        wanted = run(escaper.hide_spellings)[0].text
        if chat.continue_final_message and not _ends_with(wanted, chat.messages[-1]):
            # The template cut it as it would an old answer, but the model is to go on from it all.
            run = partial(run, hide_last=hide_all)
            wanted = run(escaper.hide_spellings)[0].text
        if blind.text == wanted:
            return blind
        with suppress(InvalidRequestError):
            rendered, contents = run(escaper.hide_brackets)
            specials = escaper.specials_in(rendered.markup)
            if rendered.text != wanted:
                # A hidden word sorts in another place. It is harmless if it adds no special token.
                rendered, contents = run(escaper.hide_brackets_alone)
            is_same = rendered.text == wanted and escaper.specials_in(rendered.markup) == specials
            if is_same and not self._lost_images(contents, rendered.markup):
                return rendered
        raise InvalidRequestError(
            "the model's chat template works on text in the messages or tools that could become a "
            "special token; take such tokens' names and brackets out of it"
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
        self, chat: Chat, habits: Habits, given: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], Rendered]:
        """With all text hidden, in the first form of the messages that loses none of it."""
        failures = []
        for string_roles in _STRING_ROLES:
            try:
                rendered, contents = self._render_as(chat, habits, given, string_roles, hide_all)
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
        habits: Habits,
        given: Mapping[str, Any],
        string_roles: tuple[str, ...],
        hide: Hider,
        hide_last: Hider | None = None,
    ) -> tuple[Rendered, list[Parts]]:
        texts: list[str] = []
        contents = [parts_of(message, partial(hide, texts=texts)) for message in chat.messages[:-1]]
        contents.append(parts_of(chat.messages[-1], partial(hide_last or hide, texts=texts)))
        if chat.continue_final_message:
            _leave_open(contents[-1])
        # A template has to read a schema's words, and to match an id with another.
        hide_data = self._escaper.hide_brackets if hide is hide_all else hide
        context = context_of(chat, contents, string_roles, habits, partial(hide_data, texts=texts))
        rendered = self._run_with(context, given, texts)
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
            change = partial(hide, texts=all_texts)
            hidden = {name: with_text_changed(value, change) for name, value in given.items()}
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
        return self._jinja.run({**self._variables, **context})

    def _lost_images(self, contents: list[Parts], markup: str) -> list[str]:
        images = sum(part["type"] == "image" for parts in contents for part in parts)
        if self._image_token and (places := markup.count(self._image_token)) != images:
            return [f"images: it has places for {places}, and the messages hold {images}"]
        return []


def _lost_texts(chat: Chat, contents: list[Parts], markup: str) -> list[str]:
    """Some models say nothing beside a call, and their templates leave such text out."""
    kept = set(MARKER.findall(markup))
    return [
        f"the text of message {number} (role {message.role})"
        for number, (message, parts) in enumerate(zip(chat.messages, contents, strict=True), 1)
        for part in parts
        if not message.tool_calls and not kept.issuperset(MARKER.findall(part.get("text", "")))
    ]


def _leave_open(parts: Parts) -> None:
    """Mark a message's end. The space after the mark will show whether the template trims."""
    if "text" not in parts[-1]:
        parts.append({"type": "text", "text": ""})
    parts[-1]["text"] += f"{END} "


def _ends_with(text: str, message: Message) -> bool:
    """Whether the message's closing text ends `text`, white space apart."""
    last = parts_of(message, str)[-1].get("text", "")
    return "".join(text.split()).endswith("".join(last.split()))


def _cut_at_the_end(rendered: Rendered, parts: Parts) -> Rendered:
    markup, found, rest = rendered.markup.rpartition(END)
    if not found:
        raise InvalidRequestError("the model's chat template would drop the message to continue")
    # Before a message with no text, the space is the template's own.
    if not rest.startswith(" ") and parts[-1]["text"].strip() != END:
        markup = markup.rstrip()
    return replace(rendered, markup=markup)
