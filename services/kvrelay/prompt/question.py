"""Tells what a user has just sent from the history that an agent resends and nobody can edit."""

from collections.abc import Sequence

from kvrelay.core.request import Message


def current_question(messages: Sequence[Message]) -> set[int]:
    """The indices of what the user has just sent, and so can mend if it is refused.

    That is the last user message, and any system messages since the last answer. In a tool loop
    there is none, since agents send what a tool brought as a user's message.
    """
    end = len(messages)
    if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
        end -= 1  # the start of an answer, to be continued
    start = end
    while start and messages[start - 1].role in ("system", "user"):
        start -= 1
    if start and messages[start - 1].role == "tool":
        return set()
    users = [at for at in range(start, end) if messages[at].role == "user"]
    return {*users[-1:], *(at for at in range(start, end) if messages[at].role == "system")}
