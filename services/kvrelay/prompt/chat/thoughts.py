"""How a model marks its reasoning, and how a request switches it."""

from typing import Any

from kvrelay.core.outline import Thought
from kvrelay.core.request import Chat

_MARKERS = (
    Thought("<think>", "</think>"),
    Thought("[THINK]", "[/THINK]"),
    Thought("<|channel>thought", "<channel|>"),
)
_SWITCHES = ("enable_thinking", "thinking")


def thought_of(template: str) -> Thought | None:
    """The markers that a template's source knows, if any."""
    return next((it for it in _MARKERS if it.opening in template or it.closing in template), None)


def switches(chat: Chat, template: str) -> dict[str, Any]:
    """The variables that say what `reasoning_effort` does. The request's own come first."""
    if not (effort := chat.reasoning_effort):
        return {}
    variables: dict[str, Any] = dict.fromkeys(_SWITCHES, effort != "none")
    return variables | ({"reasoning_effort": effort} if "reasoning_effort" in template else {})


def is_switched_off(chat: Chat) -> bool:
    is_asked_for = any(chat.chat_template_kwargs.get(name) for name in _SWITCHES)
    return chat.reasoning_effort == "none" and not is_asked_for
