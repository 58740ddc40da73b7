"""Loads a model's chat template, probes what it supports, and renders any conversation with it.

A conversation that the template would refuse, or drop a part of, is repaired first (see `history`).
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

from kvrelay.core.errors import InvalidRequestError, ModelError, PromptTooLongError
from kvrelay.core.files import read_json, read_text
from kvrelay.core.prompt_settings import ChatSettings, ImageSettings, TokenizerSettings
from kvrelay.core.request import Chat, Effort, Image, Message, Tool, ToolCall
from kvrelay.grammar.channels import channels_of
from kvrelay.grammar.tool_calls.formats import FORMATS, PLAIN
from kvrelay.prompt.chat import history, thoughts
from kvrelay.prompt.chat.context import RESULT_TAGS, TemplateCapabilities
from kvrelay.prompt.chat.escaping import MARKER, Markup, Rendered
from kvrelay.prompt.chat.rendering import Renderer, TooSlowError
from kvrelay.prompt.chat.tool_schemas import adapt_tools
from kvrelay.prompt.checks import images_of
from kvrelay.tokenizer.tokenizer import Tokenizer, any_of, looks_like_a_tag

SYSTEM, _REMINDER = (Message("system", (text,)) for text in ("first_rule", "later_rule"))
QUESTION, NEXT_QUESTION = (Message("user", (text,)) for text in ("first_words", "later_words"))
ANSWER = Message("assistant", ("said_words",))
CALL = Message("assistant", (), tool_calls=(ToolCall("a" * 9, "called_tool", '{"a": 1}'),))
RESULT = Message("tool", ("returned_words",), tool_call_id="a" * 9)
TOOLS = (Tool("listed_tool", "d", '{"type": "object", "properties": {"a": {"type": "number"}}}'),)

_TOOL_USE = Chat((QUESTION, CALL, RESULT), tools=TOOLS)
_TWO_CALLS = Chat((QUESTION, replace(CALL, tool_calls=CALL.tool_calls * 2), RESULT), tools=TOOLS)
_INNER = {"type": "object", "properties": {"b": {"type": "integer", "enum": [1]}}}
_ARGUMENTS = {
    "type": {"anyOf": [_INNER, {"const": 1}]},
    "description": {"type": "array", "items": {"$ref": "#/$defs/c"}},
    "name": _INNER,
}
_HARD_TOOLS = (
    Tool("f", "d", json.dumps({"properties": _ARGUMENTS, "$defs": {"c": _INNER}})),
    Tool("g", "d", json.dumps({"type": "object", "oneOf": [_INNER]})),
)
_LEVELS: tuple[str, ...] = get_args(Effort)[1:]
_COMPARED = re.compile(r"""role\W*==\s*['"](\w+)""")

_ANSWERED = Chat((QUESTION, ANSWER, NEXT_QUESTION))
_EVERY_KIND = (SYSTEM, QUESTION, replace(CALL, reasoning="a"), RESULT, ANSWER, NEXT_QUESTION)


def _probe_capabilities(renderer: Renderer, specials: Collection[str]) -> TemplateCapabilities:
    """Find out what a template supports by rendering small chats with it."""
    source = renderer.source
    caps = TemplateCapabilities(
        specials=frozenset(specials),
        thinks_in_parts="[THINK]" in source and "reasoning_content" not in source,
        tells_questions_by_tags=bool(re.search(rf"startswith\(['\"]{RESULT_TAGS[0]}", source)),
    )
    if "tool" not in (compared := _COMPARED.findall(source)) and "tool_response" in compared:
        caps = replace(caps, result_role="tool_response")  # as in Granite 3.0
    if renderer.try_render(Chat((QUESTION,)), caps) is None:
        caps = replace(caps, needs_a_list_of_tools=True)
    caps = _with_format(renderer, caps)
    tried = partial(renderer.try_render, caps=caps)
    has_tools = caps.format is not PLAIN
    spoken_call = Chat((QUESTION, replace(CALL, parts=ANSWER.parts), RESULT), tools=TOOLS)
    thinking = Chat((QUESTION,), chat_template_kwargs={"enable_thinking": True, "thinking": True})
    thought = renderer.thought
    return replace(
        caps,
        prints_schemas=not has_tools
        or adapt_tools(_HARD_TOOLS, partial(renderer.render_tools, caps=caps)) == _HARD_TOOLS,
        needs_descriptions=has_tools
        and renderer.render_tools([replace(TOOLS[0], description="")], caps) is None,
        results_in_turn=has_tools and _is_in_order(tried(spoken_call), RESULT, ANSWER),
        takes_first_for_question=has_tools
        and "called_tool" not in (tried(Chat((CALL, RESULT), tools=TOOLS)) or "called_tool"),
        keeps_late_system=all(
            _is_in_order(tried(chat), *(it for it in chat.messages if it.parts))
            for chat in _with_reminders(has_tools)
        ),
        opens_thoughts=bool(thought and (tried(thinking) or "").rstrip().endswith(thought.opening)),
        efforts=_efforts(renderer, caps) if "reasoning_effort" in source else {},
    )


def _with_format(renderer: Renderer, caps: TemplateCapabilities) -> TemplateCapabilities:
    """The first tool-call format whose signs are in the source and that a render confirms."""
    for format in FORMATS:
        if format is PLAIN or not all(sign in renderer.source for sign in format.signs):
            continue
        trial = replace(caps, format=format)
        text = renderer.try_render(_TOOL_USE, trial) or ""
        if "listed_tool" not in text:
            continue
        if "called_tool" not in text:
            if format.can_write:
                return replace(trial, prints_calls=False)
            continue
        gap = f"{format.after_arguments}{format.between}called_tool"
        if format.known_by_gap and gap not in (renderer.try_render(_TWO_CALLS, trial) or ""):
            continue
        opening = "".join((*format.openings[0], "called_tool"))
        if "".join(opening.split()) in "".join(text.split()):
            return trial
    return caps


def _with_reminders(has_tools: bool) -> Iterator[Chat]:
    for opening in ((), (SYSTEM,)):
        yield Chat((*opening, QUESTION, ANSWER, _REMINDER, NEXT_QUESTION))
        yield Chat((*opening, QUESTION, _REMINDER))
        if has_tools:
            yield Chat((*opening, QUESTION, CALL, RESULT, _REMINDER), tools=TOOLS)


def _is_in_order(text: str | None, *messages: Message) -> bool:
    places = [(text or "").find(str(message.parts[0])) for message in messages]
    return min(places) >= 0 and places == sorted(places)


def _efforts(renderer: Renderer, caps: TemplateCapabilities) -> dict[str, str | None]:
    """Map each effort that the template refuses or ignores to the nearest that it knows."""
    if channels := channels_of(renderer.source):
        return dict(channels.efforts)

    def tried(effort: str) -> str | None:
        is_on = effort != "none"
        variables = {"reasoning_effort": effort, "enable_thinking": is_on, "thinking": is_on}
        # A fixed clock, since the texts are compared.
        chat = Chat((QUESTION,), chat_template_kwargs=variables | {"strftime_now": "2025-01-01"})
        return renderer.try_render(chat, caps)

    texts = {level: text for level in _LEVELS if (text := tried(level)) is not None}
    known = list(texts)
    named = [it for it in known if re.search(f"['\"]{it}['\"]", renderer.source)]
    if named and "any_effort" not in (tried("any_effort") or ""):
        # Below the named levels, a default that renders like none of them is a level of its own.
        lower = known[: known.index(named[0])]
        known = [it for it in lower if texts[it] not in map(texts.get, named)] + named

    def nearest(level: str) -> str | None:
        """The higher, of two that are as near."""
        at = _LEVELS.index(level)
        return min(reversed(known), key=lambda it: abs(_LEVELS.index(it) - at), default=None)

    efforts = {level: nearest(level) for level in _LEVELS if level not in known}
    return efforts | ({"none": None} if tried("none") is None else {})


class ChatTemplate:
    """A model's chat template.

    `specials` and `words` are the names of the tokenizer's special and other added tokens. `tags`
    are the added tokens that the template or its tool-call format uses, such as `<tool_call>`. Like
    special tokens, they can come only from the template, and never from the text of a chat.
    """

    def __init__(
        self,
        settings: ChatSettings,
        image_token: str | None = None,
        specials: Collection[str] = (),
        words: Collection[str] = (),
    ) -> None:
        self.thought = thoughts.thought_of(settings.template)
        self.channels = channels_of(settings.template)
        self._specials = specials
        self._renderer = Renderer(settings, image_token, specials)
        self.tags: frozenset[str] = frozenset()
        if candidates := list(filter(looks_like_a_tag, words)):
            own_text = "\n".join(self._own_texts())
            self.tags = frozenset(word for word in candidates if word in own_text)
        if self.tags:
            self._renderer = Renderer(settings, image_token, {*specials, *self.tags})

    def _own_texts(self) -> Iterator[str]:
        """The texts to search for tags. Output counts, as a template can build a tag in pieces."""
        yield self._renderer.source
        yield from self.caps.format.markup
        if thought := self._renderer.thought:
            yield thought.opening + thought.closing
        for chat in Chat(_EVERY_KIND[:4], tools=TOOLS), Chat(_EVERY_KIND, reasoning_effort="none"):
            with suppress(InvalidRequestError):
                yield self.render(chat).markup

    @cached_property
    def caps(self) -> TemplateCapabilities:
        return _probe_capabilities(self._renderer, self._specials)

    def render(self, chat: Chat) -> Rendered:
        """Render up to the start of the assistant's answer, or refuse rather than lose a part."""
        caps, refusal = self.caps, None
        tried: list[Chat] = []
        show = partial(self._renderer.render_tools, caps=caps)
        try:
            for candidate in history.candidates(chat, caps, show):
                if candidate in tried:
                    continue
                tried.append(candidate)
                try:
                    rendered = self._renderer.render(self._marked(candidate), caps)
                    markup = self._with_thought_open(rendered.markup, candidate)
                    return replace(rendered, markup=markup, images=tuple(images_of(candidate)))
                except InvalidRequestError as error:
                    refusal = refusal or error  # the first is about the chat as it was sent
        except TooSlowError as error:
            raise PromptTooLongError(str(error)) from None
        assert refusal is not None
        raise refusal

    def _marked(self, chat: Chat) -> Chat:
        """Mark the tags that the model itself wrote in its answers, so that they are not hidden."""
        messages = list(chat.messages)
        if thought := self._renderer.thought:
            for at, message in enumerate(messages):
                is_continued = chat.continue_final_message and at == len(messages) - 1
                is_opened = self.caps.opens_thoughts and (chat.inline_reasoning or is_continued)
                if message.role == "assistant" and self.channels:
                    messages[at] = thoughts.with_thought_moved_out(message, thought, is_continued)
                elif message.role == "assistant":
                    messages[at] = thoughts.with_thought_marked(message, thought, is_opened)
        if chat.continue_final_message and messages[-1].role == "assistant":
            messages[-1] = self._with_calls_marked(messages[-1])
        return replace(chat, messages=tuple(messages))

    def _with_thought_open(self, markup: str, chat: Chat) -> str:
        """Give a thought that is to be continued its header. The template took it for text."""
        if not (self.channels and self.thought and thoughts.ends_in_thought(chat, self.thought)):
            return markup
        return self.channels.thought.join(markup.rsplit(self.channels.answers[0], 1))

    def _with_calls_marked(self, answer: Message) -> Message:
        """Mark the tool-call tags of an answer to be continued, which can end inside a call."""
        markup = "\n".join(self.caps.format.markup)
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


def read_template(path: Path) -> str:
    """Read `--chat-template`: Jinja text, or a .json file's `chat_template`. It must compile."""
    is_json = path.suffix.lower() == ".json"
    template = read_json(path).get("chat_template") if is_json else read_text(path)
    if not isinstance(template, str) or not template.strip():
        raise ModelError(f"--chat-template names {path}, which holds no template")
    try:
        ChatTemplate(ChatSettings(template))
    except ModelError as error:
        raise ModelError(f"--chat-template {path}: {error}") from error
    return template


def chat_settings(
    template: str,
    tokenizer: TokenizerSettings,
    images: ImageSettings | None,
    token_names: Mapping[str, str],
) -> ChatSettings:
    """Pair a template with its variables: `token_names`, plus `bos_token` and `eos_token`."""
    name_of = {token_id: name for name, token_id in tokenizer.specials.items()}
    variables = dict(token_names)
    if tokenizer.bos_id in name_of:
        variables["bos_token"] = name_of[tokenizer.bos_id]
    if tokenizer.eos_ids and tokenizer.eos_ids[0] in name_of:
        variables.setdefault("eos_token", name_of[tokenizer.eos_ids[0]])
    # In transformers a processor adds the BOS that its template lacks, and a tokenizer does not.
    return ChatSettings(template, variables, adds_bos=bool(images and tokenizer.bos_count))


def turn_ends(
    tokenizer: Tokenizer, config: Mapping[str, Any], chat: ChatSettings | None
) -> list[int]:
    """The tokens that end an answer, of which generation_config.json may leave some out.

    They are the EOS tokens of config.json, and the token with which the template closes an answer.
    With channels that token closes each message of an answer, and the format names the turn's ends.
    """
    # A vision model's text config can still name its base model's EOS, which it now pads with.
    text = config.get("text_config") or {}
    of_text = [it for it in as_id_list(text.get("eos_token_id")) if it != text.get("pad_token_id")]
    ends = [*as_id_list(config.get("eos_token_id")), *of_text]
    if chat:
        template = ChatTemplate(chat, specials=tokenizer.specials)
        closings = (
            template.channels.turn_ends if template.channels else [template.after_an_answer()]
        )
        firsts = (next(tokenizer.split(closing), "") for closing in closings)
        ends += [piece for piece in firsts if isinstance(piece, int)]
    # A config may hold its class's default id, which in this vocabulary is a piece of text.
    return [token_id for token_id in ends if token_id in tokenizer.specials.values()]


def as_id_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
