"""The markers around a model's reasoning (its *thought*), and the variables that switch it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from kvrelay.core.job import Thought
from kvrelay.core.request import Chat, Image, Message
from kvrelay.grammar.channels import channels_of
from kvrelay.prompt.chat.escaping import Markup

_MARKERS = (
    Thought("<think>", "</think>"),
    Thought("[THINK]", "[/THINK]"),
    Thought("<|channel>thought", "<channel|>"),
)
_OTHER_CLOSING = re.compile(r"</([\w:]*(?:think|thought|reason)\w*)>")
_SWITCHES = ("enable_thinking", "thinking")


def thought_of(template: str) -> Thought | None:
    """The reasoning markers, such as `<think>`, that a template's source mentions, if any."""
    if channels := channels_of(template):
        return replace(_MARKERS[0], channels=channels.name)
    return next((it for it in _MARKERS if it.opening in template or it.closing in template), None)


def inline_thought_of(template: str) -> Thought | None:
    """Like `thought_of`, but also finds unknown markers, whose thoughts stay in the text."""
    other = _OTHER_CLOSING.search(template)
    return thought_of(template) or (Thought(f"<{other[1]}>", other[0]) if other else None)


def with_thought_marked(answer: Message, thought: Thought, is_opened: bool) -> Message:
    """Mark the markers of a thought that opens the answer, but not markers that it only quotes.

    `is_opened` says that the template wrote the opening marker, so the text lacks it.
    """
    text, others = _opening_text(answer)
    inside, closing, after = text.partition(thought.closing)
    before, opening, inside = inside.partition(thought.opening)
    if opening:
        is_thought = not before.strip()
    else:
        has_own_line = closing and before[-1:] in "\n" and after[:1] in "\n"
        is_code = before.count("```") % 2
        is_thought = bool(is_opened and not answer.reasoning and has_own_line and not is_code)
    if not is_thought:
        return answer
    marked = filter(None, (before, Markup(opening), inside, Markup(closing), after))
    return replace(answer, parts=(*marked, *others))


def with_thought_moved_out(answer: Message, thought: Thought, is_continued: bool) -> Message:
    """Make reasoning of an inline thought that opens the answer, for a model with channels.

    A thought that is still open and `is_continued` stays as the message's text, without its marker.
    """
    text, others = _opening_text(answer)
    before, opening, rest = text.partition(thought.opening)
    if before.strip() or not opening:
        return answer
    inside, closing, after = rest.partition(thought.closing)
    if is_continued and not closing:
        return replace(answer, parts=(inside, *others))
    reasoning = "\n\n".join(filter(None, (answer.reasoning, inside.strip())))
    after = after.removeprefix("\n").removeprefix("\n")
    return replace(answer, parts=(after, *others), reasoning=reasoning)


def ends_in_thought(chat: Chat, thought: Thought) -> bool:
    """Whether the chat is to be continued inside a thought that its last message opens."""
    text = text_to_continue(chat)
    return text.startswith(thought.opening) and thought.closing not in text


def text_to_continue(chat: Chat) -> str:
    parts = chat.messages[-1].parts if chat.continue_final_message else ()
    return "".join(part for part in parts if isinstance(part, str)).strip()


def _opening_text(answer: Message) -> tuple[str, tuple[str | Image, ...]]:
    """The text that an answer begins with, and its other parts."""
    texts = [*takewhile(lambda part: type(part) is str, answer.parts)]
    return "".join(map(str, texts)), answer.parts[len(texts) :]


def without_thought(text: str, thought: Thought | None) -> str:
    """A text without its thought. Its only markers must be those of `with_thought_marked`."""
    return text.rpartition(thought.closing)[2].partition(thought.opening)[0] if thought else text


def switches(chat: Chat, template: str) -> dict[str, Any]:
    """The variables that `reasoning_effort` implies. `chat_template_kwargs` overrides them."""
    if not (effort := chat.reasoning_effort):
        return {}
    variables: dict[str, Any] = dict.fromkeys(_SWITCHES, effort != "none")
    return variables | ({"reasoning_effort": effort} if "reasoning_effort" in template else {})


def with_a_known_effort(
    variables: Mapping[str, Any], efforts: Mapping[str, str | None]
) -> dict[str, Any]:
    known = dict(variables)
    if isinstance(effort := known.get("reasoning_effort"), str) and effort in efforts:
        del known["reasoning_effort"]
        known |= {"reasoning_effort": efforts[effort]} if efforts[effort] else {}
    return known


def is_switched_off(chat: Chat) -> bool:
    is_asked_for = any(chat.chat_template_kwargs.get(name) for name in _SWITCHES)
    return chat.reasoning_effort == "none" and not is_asked_for
