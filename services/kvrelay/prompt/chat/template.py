"""A model's chat template, which takes any history: what it would refuse or lose is repaired."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby

from kvrelay.core.errors import InvalidRequestError, PromptTooLongError
from kvrelay.core.request import Chat, Image, Message
from kvrelay.prompt.chat import history, thoughts
from kvrelay.prompt.chat.habits import Habits
from kvrelay.prompt.chat.jinja import TooSlowError
from kvrelay.prompt.chat.markers import MARKER, Markup, Rendered
from kvrelay.prompt.chat.probes import (
    ANSWER,
    CALL,
    NEXT_QUESTION,
    QUESTION,
    RESULT,
    SYSTEM,
    TOOLS,
    habits_of,
)
from kvrelay.prompt.chat.rendering import Renderer
from kvrelay.prompt.checks import images_of
from kvrelay.prompt.folder import ChatSettings
from kvrelay.prompt.tokenizer.names import any_of, looks_like_a_tag

_ANSWERED = Chat((QUESTION, ANSWER, NEXT_QUESTION))
_EVERY_KIND = (SYSTEM, QUESTION, replace(CALL, reasoning="a"), RESULT, ANSWER, NEXT_QUESTION)


class ChatTemplate:
    """`specials` and `words` are the names of the tokenizer's special and other added tokens.

    `tags` are the words that the template or its format of calls uses, such as `<tool_call>`.
    Like special tokens, they come only from the template, and never from the text of a chat.
    """

    def __init__(
        self,
        settings: ChatSettings,
        image_token: str | None = None,
        specials: Collection[str] = (),
        words: Collection[str] = (),
    ) -> None:
        self.thought = thoughts.thought_of(settings.template)
        self._specials = specials
        self._renderer = Renderer(settings, image_token, specials)
        self.tags: frozenset[str] = frozenset()
        if candidates := list(filter(looks_like_a_tag, words)):
            own_text = "\n".join(self._own_texts())
            self.tags = frozenset(word for word in candidates if word in own_text)
        if self.tags:
            self._renderer = Renderer(settings, image_token, {*specials, *self.tags})

    def _own_texts(self) -> Iterator[str]:
        """Its output counts too, since a template can put a tag together from pieces."""
        yield self._renderer.source
        yield from self.habits.format.markup
        if thought := self._renderer.thought:
            yield thought.opening + thought.closing
        for chat in Chat(_EVERY_KIND[:4], tools=TOOLS), Chat(_EVERY_KIND, reasoning_effort="none"):
            with suppress(InvalidRequestError):
                yield self.render(chat).markup

    @cached_property
    def habits(self) -> Habits:
        return habits_of(self._renderer, self._specials)

    def render(self, chat: Chat) -> Rendered:
        """Render up to the start of the assistant's answer, or refuse rather than lose a part."""
        habits, refusal = self.habits, None
        tried: list[Chat] = []
        show = partial(self._renderer.declaring, habits=habits)
        try:
            for version in history.versions(chat, habits, show):
                if version in tried:
                    continue
                tried.append(version)
                try:
                    rendered = self._renderer.render(self._marked(version), habits)
                    return replace(rendered, images=tuple(images_of(version)))
                except InvalidRequestError as error:
                    refusal = refusal or error  # which is about the chat as its author knows it
        except TooSlowError as error:
            raise PromptTooLongError(str(error)) from None
        assert refusal is not None
        raise refusal

    def _marked(self, chat: Chat) -> Chat:
        """With the tags that the model itself wrote into its answers told from their text."""
        messages = list(chat.messages)
        if thought := self._renderer.thought:
            for at, message in enumerate(messages):
                is_continued = chat.continue_final_message and at == len(messages) - 1
                is_opened = self.habits.opens_thoughts and (chat.inline_reasoning or is_continued)
                if message.role == "assistant":
                    messages[at] = thoughts.with_thought_marked(message, thought, is_opened)
        if chat.continue_final_message and messages[-1].role == "assistant":
            messages[-1] = self._with_calls_marked(messages[-1])
        return replace(chat, messages=tuple(messages))

    def _with_calls_marked(self, answer: Message) -> Message:
        """An answer that is to be continued can end inside a call."""
        markup = "\n".join(self.habits.format.markup)
        tags = any_of(tag for tag in self.tags if tag in markup)
        parts: list[str | Image] = []
        for kind, group in groupby(answer.parts, type):
            run = list(group)
            if kind is str:
                pieces = enumerate(tags.split("".join(map(str, run))))
                run = [Markup(piece) if index % 2 else piece for index, piece in pieces]
            parts += run
        return replace(answer, parts=tuple(parts))

    def has_place_for_images(self, message: Message) -> bool:
        return (message.role, bool(message.tool_calls)) in self._image_places

    @cached_property
    def _image_places(self) -> set[tuple[str, bool]]:
        """The roles whose messages can hold an image, each with and without calls."""
        places: set[tuple[str, bool]] = set()
        for at, message in enumerate(_EVERY_KIND):
            messages = list(_EVERY_KIND)
            messages[at] = replace(message, parts=(*message.parts, Image(b"")))
            with suppress(InvalidRequestError):
                self.render(Chat(tuple(messages)))
                places.add((message.role, bool(message.tool_calls)))
        return places

    @cached_property
    def spaces_answers(self) -> bool:
        """Whether an answer's first space is the template's own, as after "Assistant:".

        The model has to write that space, and the template adds it again to an earlier answer.
        """
        try:
            asked, answered = self.render(Chat((QUESTION,))), self.render(_ANSWERED)
        except InvalidRequestError:
            return False
        return answered.markup.startswith(asked.markup + " ")

    def after_an_answer(self) -> str:
        """What the template writes between an answer and the next question, without white space."""
        try:
            rendered = self.render(_ANSWERED)
        except InvalidRequestError:
            return ""
        pieces = MARKER.split(rendered.markup)
        return pieces[-3].strip() if pieces[-4::2] == ["1", "2"] else ""
